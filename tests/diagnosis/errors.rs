//! The library's errors, on the simulated node.

use std::assert_matches;
use std::fs;
use std::time::{Duration, Instant};

use gpuprof::callbacks::Callbacks;
use gpuprof::counters::Counters;
use gpuprof::diagnosis::{Cause, Library};
use gpuprof::doctor::Capability;
use gpuprof::watch::{Field, Route, Watch};
use gpuprof::{Error, doctor};
use sim::engine::{self, Engine};
use sim::{Node, Test, control};

pub fn tests() -> Vec<Test> {
    vec![
        engine::role(),
        Test::new("errors::a_denial_keeps_its_call_and_status", denial).on([Node::denied()]),
        Test::new("errors::busy_counters_are_a_conflict", conflict).on([Node::busy()]),
        Test::new("errors::an_engine_that_holds_the_counters_is_named", engine_holds)
            .on([Node::a100()])
            .simulator_only(),
        Test::new("errors::another_subscriber_is_named", subscriber)
            .on([Node::h100().set("SUBSCRIBER", "Kineto")]),
        Test::new("errors::hidden_gpus_are_told_from_missing_ones", hidden)
            .on([Node::h100().env("CUDA_VISIBLE_DEVICES", "").fail("cuInit", 100, 0)]),
        Test::new("errors::a_missing_library_lists_where_it_was_sought", missing)
            .on([Node::h100().env("GPUPROF_CUPTI_LIB", "/no/such/libcupti.so.13")]),
        Test::new("errors::a_start_that_works_gathers_nothing", success).simulator_only(),
        Test::new("errors::a_hanging_nvml_delays_one_error", hanging_nvml).on([Node::denied()]),
        Test::new("errors::are_small_and_can_be_shared", shared).without_node(),
        Test::new("errors::the_doctor_does_not_conflict_with_itself", healthy)
            .on([Node::a100()])
            .simulator_only(),
        Test::new("errors::the_doctor_outlasts_a_frozen_engine", frozen).on([Node::a100()]).simulator_only(),
    ]
}

pub fn take_counters() -> gpuprof::Result<()> {
    Counters::new(["sm__ctas_launched.sum"]).start()?.finish().map(drop)
}

fn embed() -> gpuprof::Result<()> {
    Watch::new(Field::DCP).route(Route::Embedded).start()?.next().transpose().map(drop)
}

fn use_engine(engine: &Engine) {
    // SAFETY: this process has one thread so far.
    unsafe { std::env::set_var("GPUPROF_DCGM_HOST", engine.address()) };
}

fn denial() {
    let error = take_counters().unwrap_err();
    let Error::PermissionDenied(why) = &error else { panic!("{error}") };
    assert_eq!((why.library(), why.status(), error.exit_status()), (Some(Library::Cupti), Some(35), 3));
    for part in
        [why.call().unwrap(), "ERR_NVGPUCTRPERM", "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES (35)", why.remedy()]
    {
        assert!(error.to_string().contains(part) && format!("{error:?}").contains(part), "{error}");
    }
    // This needs the driver's version, which only NVML tells on the simulator.
    assert!(error.to_string().contains("PERFMON"), "{error}");
    let Err(Error::PermissionDenied(why)) = embed() else { panic!("DCGM was not denied") };
    assert_eq!((why.library(), why.status()), (Some(Library::Dcgm), Some(-29)));
}

fn conflict() {
    for error in [take_counters().unwrap_err(), embed().unwrap_err()] {
        assert!(matches!(error, Error::Conflict(_)) && error.exit_status() == 4, "{error}");
    }
}

fn engine_holds() {
    let engine = Engine::on_socket(&[]).unwrap();
    use_engine(&engine);
    let _watching = Watch::new(Field::DCP).start().unwrap();
    let Err(Error::Conflict(why)) = take_counters() else { panic!("the counters were free") };
    // Another test's profiler would come first, were one in sight.
    if why.cause() == Cause::ProfilerHoldsCounters {
        sim::ignore("a profiler runs on this machine");
    }
    assert_eq!(why.cause(), Cause::HostEngineHoldsCounters);
    assert_eq!(why.holder().unwrap().address.as_deref(), Some(engine.address()));
}

fn subscriber() {
    let Err(Error::Conflict(why)) = Callbacks::new().subscribe() else { panic!("no conflict") };
    assert_eq!((why.cause(), &*why.holder().unwrap().name), (Cause::SecondSubscriber, "Kineto"));
}

fn hidden() {
    let Err(Error::Setup(why)) = take_counters() else { panic!("not a matter of setup") };
    assert_eq!((why.cause(), why.call()), (Cause::GpusHidden, Some("cuInit")));
}

fn missing() {
    let Err(Error::Setup(why)) = take_counters() else { panic!("not a matter of setup") };
    assert_eq!(why.cause(), Cause::CuptiNotFound);
    assert!(why.evidence().iter().any(|line| line.contains("tried") && line.contains("/no/such")), "{why}");
}

fn success() {
    let nvml_is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libnvidia-ml");
    take_counters().unwrap();
    assert!(!nvml_is_loaded());
    control::fail("cuptiRangeProfilerEnable", 26, 0);
    take_counters().unwrap_err();
    assert!(nvml_is_loaded());
}

fn hanging_nvml() {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("nvml.c"), folder.path().join("nvml.so"));
    fs::write(&source, "int pause(void); int nvmlInit_v2(void) { for (;;) pause(); }").unwrap();
    let mut cc = std::process::Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o"]).args([&library, &source]);
    assert!(cc.status().unwrap().success());
    // SAFETY: the library has no initialiser. Once loaded, it is what its soname finds.
    let _nvml = unsafe { libloading::Library::new(&library) }.unwrap();

    for _ in 0..20 {
        assert_matches!(take_counters(), Err(Error::PermissionDenied(_)));
    }
    let names =
        fs::read_dir("/proc/self/task").unwrap().flat_map(|task| fs::read(task.unwrap().path().join("comm")));
    // The last error's other three threads may not have ended yet.
    assert!((1..=4).contains(&names.filter(|name| name.starts_with(b"gpuprof-facts")).count()));
}

fn shared() {
    fn can_be_shared<T: Send + Sync + Clone + std::error::Error + 'static>() {}
    can_be_shared::<Error>();
    assert!(size_of::<Error>() <= 72);
    let error = gpuprof::diagnosis::Snapshot::load("/no/such/file").unwrap_err();
    assert_eq!(format!("{:?}", error.clone()), format!("{error:?}"));
}

fn healthy() {
    let engine = Engine::on_socket(&[]).unwrap();
    use_engine(&engine);
    let report = doctor::Doctor::new().timeout(Duration::from_secs(60)).run();
    assert!(
        [Capability::Tracing, Capability::Counters, Capability::Dcp].map(|it| report.works(it)) == [true; 3],
        "{report}"
    );
    assert_eq!(report.exit_status(), 0);
    take_counters().expect("the doctor has let go");
}

fn frozen() {
    let engine = Engine::on_socket(&[]).unwrap();
    use_engine(&engine);
    engine.freeze();
    let began = Instant::now();
    let report = doctor::doctor();
    // libdcgm would wait for two minutes, and a watch for five seconds.
    assert!(began.elapsed() < Duration::from_secs(4));
    assert!(!report.works(Capability::Dcp) && report.exit_status() == 1, "{report}");
}
