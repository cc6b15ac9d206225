//! `gpuprof dmon`, on NVIDIA's real libdcgm.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitCode, Stdio};

use serde_json::{Value, json};
use sim::engine::{self, Engine};
use sim::{Node, Test};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let test = |name, body: fn() -> Result| Test::new(name, body).simulator_only();
    let mig = |gpus, instances| [Node::h100().gpus(gpus).set("MIG", instances)];
    sim::main([
        engine::role(),
        test("prints_the_layout_of_dcgmi", prints_the_layout_of_dcgmi).on([Node::a100().gpus(2)]),
        test("repeats_the_header", repeats_the_header),
        test("takes_values_as_files_and_people_give_them", takes_values_as_files_and_people_give_them)
            .on([Node::h100().gpus(3)]),
        test("shows_mig_rows_by_default", shows_mig_rows_by_default).on(mig(2, 1)),
        test("prints_csv_and_json", prints_csv_and_json).on(mig(1, 1)),
        test("promtool_parses_the_prometheus_text", promtool_parses_the_prometheus_text).on(mig(2, 2)),
        Test::new("lists_fields_with_or_without_libdcgm", lists_fields_with_or_without_libdcgm),
        Test::new("bad_arguments_exit_with_2", bad_arguments_exit_with_2),
        Test::new("exits_if_the_first_connection_fails", exits_if_the_first_connection_fails),
        test("permission_exits_with_3", || refused(3)).on([Node::denied()]),
        test("a_conflict_exits_with_4", || refused(4)).on([Node::busy()]),
        Test::new("a_closed_pipe_is_a_quiet_exit", || quiet_exit(false)),
        Test::new("ctrl_c_is_a_quiet_exit", || quiet_exit(true)),
        Test::new("outlives_a_restart_of_the_engine", outlives_a_restart_of_the_engine),
        test("stays_small_on_nvml", stays_small_on_nvml).on(mig(8, 7)),
    ])
}

fn dmon(arguments: &str) -> Command {
    let mut command = sim::cli();
    command.arg("dmon");
    if !arguments.contains("-d ") {
        command.args(["-d", "100"]);
    }
    command.args(arguments.split(' '));
    command
}

/// Standard output, after checking the exit status. A failure gives standard error.
#[track_caller]
fn output(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{errors}");
    if status != 0 {
        return errors;
    }
    assert_eq!(errors, "");
    String::from_utf8(output.stdout).unwrap()
}

fn spawn(command: &mut Command) -> Result<(Child, impl Iterator<Item = String> + use<>)> {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| line.unwrap());
    Ok((child, lines))
}

fn prints_the_layout_of_dcgmi() -> Result {
    let engine = Engine::on_tcp()?;
    let text = output(
        dmon("-c 1 -i 1 --host").args([engine.address(), "-e", "1001, smact,Tensor_Active,155,140,"]),
        0,
    );
    let expected = [
        "#Entity         GRACT        SMACT        TENSO        POWER             MMTMP",
        "ID                                                     W                 C",
        "GPU 1           0.893        0.760        0.589        288.000           N/A",
    ];
    assert_eq!(text.lines().map(str::trim_end).collect::<Vec<_>>(), expected);
    Ok(())
}

fn repeats_the_header() -> Result {
    let text = output(&mut dmon("--nvml -e 1001 -c 16 -i -1"), 0);
    let headers: Vec<_> =
        text.lines().enumerate().filter(|(_, line)| line.starts_with('#')).map(|(at, _)| at).collect();
    assert_eq!((headers, text.matches("GPU 0").count()), (vec![0, 17], 16));
    Ok(())
}

fn takes_values_as_files_and_people_give_them() -> Result {
    let engine = Engine::on_tcp()?;
    let plain = output(dmon("-e 1002,150 -i 0,2 -c 1 --host").arg(engine.address()), 0);
    let host = format!(" TCP://{}\r\n", engine.address().replace("127.0.0.1", "LocalHost"));
    let mut typed = sim::cli();
    typed.args([
        "dmon",
        "-e",
        "\u{feff}SmAct\r\n150\r\n",
        "-i",
        "\u{feff}GPU:0\r\n 2\r\n",
        "-d",
        " 100",
        "-c",
        "1\r",
    ]);
    assert_eq!(output(typed.env("GPUPROF_DCGM_HOST", host), 0), plain);
    Ok(())
}

fn shows_mig_rows_by_default() -> Result {
    let engine = Engine::on_socket(&[])?;
    let text = output(&mut dmon("--nvml -e 1002 -c 1"), 0);
    let rows: Vec<_> = text.lines().skip(2).map(str::trim_end).collect();
    assert_eq!(
        rows,
        ["GPU 0           0.800", "GPU-I 0         0.796", "GPU 1           0.760", "GPU-I 7         0.756"]
    );
    assert_eq!(output(dmon("-e 1002 -c 1").env("GPUPROF_DCGM_HOST", engine.address()), 0), text);
    Ok(())
}

fn prints_csv_and_json() -> Result {
    let uuid = "GPU-51b00000-0000-0000-0000-000000000000";
    let text = output(&mut dmon("--nvml -e 1002,1009 -c 2 --format CSV"), 0);
    let rows: Vec<_> = text.lines().map(|line| line.split_once(',').unwrap()).collect();
    assert_eq!((rows.len(), rows[0]), (5, ("time", "entity,gpu,uuid,sm_active,pcie_tx_bytes")));
    assert_eq!(
        [rows[1].1, rows[2].1],
        [format!("GPU 0,0,{uuid},0.8,1258291200"), format!("GPU-I 0,0,{uuid},0.796,")]
    );
    assert!(rows[1].0.parse::<f64>()? < rows[3].0.parse()?);

    let mut record: Value =
        serde_json::from_str(&output(&mut dmon("--nvml -e 1002,1009 -c 1 -i i:0 --format json"), 0))?;
    assert!(record["time"].take().as_f64() > Some(1e9));
    let expected = json!({
        "time": null, "entity": "GPU-I 0", "gpu": 0, "uuid": uuid, "gpu_instance": 7,
        "values": {"sm_active": 0.796, "pcie_tx_bytes": null}, "blanks": {"pcie_tx_bytes": "unsupported"},
    });
    assert_eq!(record, expected);
    Ok(())
}

fn promtool_parses_the_prometheus_text() -> Result {
    let engine = Engine::on_socket(&[])?;
    let mut command =
        dmon("-e 1001,1004,1009,50,55,150,155,203 -i *,*/*,*/*/* -d 500 --format prometheus --host");
    let page = output(command.arg(engine.address()).env("NODE_NAME", "a\"b\\c\nd"), 0);
    assert_eq!(page.matches("\nDCGM_FI_PROF_PIPE_TENSOR_ACTIVE{").count(), 8, "{page}");
    let check = |page: &str| -> Result<_> {
        let mut promtool = Command::new("promtool");
        let Ok(mut child) =
            promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()
        else {
            assert!(std::env::var_os("GPUPROF_TEST_ALL_TOOLS").is_none(), "promtool is not installed");
            sim::ignore("promtool is not installed");
        };
        child.stdin.take().unwrap().write_all(page.as_bytes())?;
        let output = child.wait_with_output()?;
        Ok((output.status.code(), String::from_utf8(output.stderr)?))
    };
    // 3 is lint, which dcgm-exporter's `modelName` always trips.
    let (status, remarks) = check(&page)?;
    assert!(status == Some(3) && remarks.lines().all(|line| line.contains("camelCase")), "{remarks}");
    assert_eq!(check(&page.replace("\\\"", "\""))?.0, Some(1));
    Ok(())
}

fn lists_fields_with_or_without_libdcgm() {
    let has = |text: &str, row: [&str; 2]| text.lines().any(|line| line.split_whitespace().skip(1).eq(row));
    let text = output(sim::cli().args(["dmon", "-l"]), 0);
    assert!(has(&text, ["SMACT", "1002"]) && has(&text, ["POWER", "155"]), "{text}");
    assert_eq!(output(sim::cli().args(["dmon", "--host", "/no/engine", "-l"]), 0), text);
    let text = output(sim::cli().args(["dmon", "-l"]).env("GPUPROF_DCGM_LIB", "/nonexistent"), 0);
    assert!(has(&text, ["SMACT", "1002"]) && !has(&text, ["POWER", "155"]), "{text}");
}

fn bad_arguments_exit_with_2() {
    for (arguments, named) in [
        ("-c 1", "--field-id"),
        ("-e smack", "smack"),
        ("-e ,", "one field"),
        ("-e 1001 -i cpu:0", "cpu:0"),
        ("-e 1001 -d 10", "100 ms"),
        ("-e 1001 -d 1s", "no unit"),
        ("-l -e 1001", "--list"),
        ("-e 1001 --nvml --embedded", "--embedded"),
        ("-e 155 --nvml", "155"),
        ("-e 1001 --host a:b", "a:b"),
    ] {
        let errors = output(sim::cli().arg("dmon").args(arguments.split(' ')), 2);
        assert!(errors.contains(named), "{arguments}: {errors}");
    }
}

fn exits_if_the_first_connection_fails() -> Result {
    let mut engine = Engine::on_socket(&[])?;
    engine.freeze();
    assert!(output(dmon("-e 150 --timeout 200 --host").arg(engine.address()), 1).contains("-11"));
    engine.kill();
    assert!(output(dmon("-e 150 --host").arg(engine.address()), 1).contains(engine.address()));
    Ok(())
}

fn refused(status: i32) -> Result {
    assert!(output(&mut dmon("-e 1001 --embedded"), status).contains("dcgmWatchFields"));
    Ok(())
}

fn quiet_exit(by_signal: bool) -> Result {
    let (child, mut lines) = spawn(&mut dmon("-e 150 --embedded"))?;
    assert!(lines.any(|line| line.starts_with("GPU")));
    if by_signal {
        // SAFETY: `kill` takes no pointer, and the id is that of a child which has not been waited for.
        unsafe { libc::kill(child.id().cast_signed(), libc::SIGINT) };
        assert!(lines.all(|line| !line.is_empty()));
    }
    drop(lines);
    let output = child.wait_with_output()?;
    assert_eq!((output.status.code(), String::from_utf8(output.stderr)?), (Some(0), String::new()));
    Ok(())
}

fn outlives_a_restart_of_the_engine() -> Result {
    let mut engine = Engine::on_tcp()?;
    let (mut child, mut lines) = spawn(dmon("-e 150 -c 30 --format json --host").arg(engine.address()))?;
    lines.next().unwrap();
    engine.restart()?;
    assert!(lines.count() > 10 && child.wait()?.success());
    let mut errors = String::new();
    child.stderr.unwrap().read_to_string(&mut errors)?;
    assert!(errors.starts_with("warning: "), "{errors}");

    // With a count, it ends even if the engine stays away.
    let (mut child, mut lines) =
        spawn(dmon("-e 150 -c 4 -d 1000 --timeout 3000 --host").arg(engine.address()))?;
    lines.next().unwrap();
    engine.kill();
    assert_eq!(child.wait()?.code(), Some(1));
    Ok(())
}

fn stays_small_on_nvml() -> Result {
    let fields = (1001..=1012).map(|id| id.to_string()).collect::<Vec<_>>().join(",");
    let (mut child, mut lines) = spawn(&mut dmon(&format!("--nvml -e {fields}")))?;
    lines.nth(64 * 30).unwrap();
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kibibytes: u64 = peak.trim_end_matches("kB").trim().parse()?;
    println!("peak resident set: {kibibytes} KiB");
    assert!(kibibytes < 20 << 10);
    drop(lines);
    Ok(child.wait().map(drop)?)
}
