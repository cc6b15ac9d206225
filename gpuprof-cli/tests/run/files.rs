use std::process::Command;

use sim::Test;

use crate::support::{Folder, end, program, script};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(an_earlier_file_is_replaced_only_when_asked),
        test!(a_name_taken_during_the_run_is_left_alone),
        test!(a_bad_name_is_refused_before_the_program_runs),
        test!(each_launcher_gives_each_rank_a_file),
        test!(a_launcher_inside_gives_each_process_a_file),
        test!(hta_loads_the_files_of_an_mpirun).timeout(std::time::Duration::from_secs(900)).simulator_only(),
    ]
}

fn an_earlier_file_is_replaced_only_when_asked() {
    let folder = Folder::new();
    folder.run("-o t.json", program("add"));
    let ended = end(&mut folder.command("-o t.json", script("echo ran")));
    assert!(
        ended.status.code() == Some(2) && ended.stdout.is_empty() && ended.stderr.contains("--force"),
        "{ended:?}"
    );
    assert_eq!(folder.kernels("t.json"), ["vector_add"]);
    folder.run("-o t.json --force", program("sub"));
    assert_eq!((folder.files().len(), folder.kernels("t.json")), (1, vec!["vector_sub".to_owned()]));
}

fn a_name_taken_during_the_run_is_left_alone() {
    let folder = Folder::new();
    folder.run("-o t.json", script(r#"echo mine > t.json; "$@" add"#));
    assert_eq!((&*folder.text("t.json"), folder.kernels("t.2.json").len()), ("mine\n", 1));
}

fn a_bad_name_is_refused_before_the_program_runs() {
    let folder = Folder::new();
    for (options, status) in [("-o t.txt", 2), ("-o t", 2), ("-o absent/t.json", 1)] {
        let ended = end(&mut folder.command(options, script("echo ran")));
        assert!(
            ended.status.code() == Some(status) && ended.stdout.is_empty() && folder.files().is_empty(),
            "{ended:?}"
        );
    }
}

fn each_launcher_gives_each_rank_a_file() {
    let folder = Folder::new();
    for (rank, variable) in
        ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"].into_iter().enumerate()
    {
        let mut command = folder.command("-o t.json", program("add"));
        assert!(end(command.env("SLURM_PROCID", "9").env(variable, format!("{rank} "))).status.success());
        assert_eq!(folder.trace(&format!("t.rank{rank}.json"))["distributedInfo"]["rank"], rank);
    }
    assert!(
        end(folder
            .command("-o one.JSON.gz", program("add"))
            .env("SLURM_PROCID", "0")
            .env("SLURM_NTASKS", "1"))
        .status
        .success()
    );
    assert!(end(folder.command("-o two.json.gz", program("add")).env("RANK", "1")).status.success());
    assert!(
        ["one.JSON.gz", "two.rank1.json.gz"].iter().all(|file| folder.files().contains(&file.to_string()))
    );
}

fn a_launcher_inside_gives_each_process_a_file() {
    let folder = Folder::new();
    let job = || script(r#"RANK=0 "$@" add & RANK=1 "$@" sub & RANK=1 "$@" sub & wait"#);
    folder.run("-o t.pftrace", job());
    let files = folder.files();
    assert!(
        files.len() == 3
            && files[0] == "t.rank0.pftrace"
            && files[1..].iter().all(|file| file.starts_with("t.rank1.pid")),
        "{files:?}"
    );
    assert_eq!(end(&mut folder.command("-o t.pftrace", job())).status.code(), Some(2));
}

fn hta_loads_the_files_of_an_mpirun() {
    if Command::new("mpirun").arg("--version").output().is_err() {
        assert!(std::env::var_os("GPUPROF_TEST_ALL_TOOLS").is_none(), "mpirun is not installed");
        sim::ignore("mpirun is not installed");
    }
    // Open MPI's own settings for a one-node job on loopback, as root or not.
    let settings = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_oob_tcp_if_include", "lo"),
        ("OMPI_MCA_plm", "isolated"),
    ];
    let mpirun = ["mpirun", "--oversubscribe", "-n", "2"];
    let (outside, inside) = (Folder::new(), Folder::new());
    let mut each_rank = outside.prepare(Command::new(mpirun[0]));
    each_rank
        .args(&mpirun[1..])
        .arg(sim::cli().get_program())
        .args(["run", "-o", "t.json", "--"])
        .args(program("add:3"));
    let whole_job =
        inside.command("-o t.json", mpirun.map(Into::into).into_iter().chain(program("add:3")).collect());

    for (folder, mut command) in [(outside, each_rank), (inside, whole_job)] {
        let ended = end(command.envs(settings).env_remove("TMPDIR"));
        assert!(ended.status.success() && folder.files() == ["t.rank0.json", "t.rank1.json"], "{ended:?}");
        let mut hta = sim::wheels::python(&["holistictraceanalysis==0.5.0", "pyyaml"]).unwrap();
        let read = hta
            .arg(sim::root().join("tests/trace/validate.py"))
            .arg("hta")
            .arg(folder.0.path())
            .output()
            .unwrap();
        let found: serde_json::Value =
            serde_json::from_slice(&read.stdout).unwrap_or_else(|_| panic!("{read:?}"));
        assert_eq!(found["ranks"], serde_json::json!([0, 1]));
        assert!(found["kernels"]["COMPUTATION vector_add"].as_f64().unwrap() > 0.0, "{found}");
    }
}
