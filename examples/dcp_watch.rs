//! Prints five readings of DCP fields 1001 to 1004. `--embedded` forces an engine inside this process.

use std::process::ExitCode;

use gpuprof::watch::{Field, Route, Watch};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(error.exit_status())
        }
    }
}

fn run() -> gpuprof::Result<()> {
    let mut watch = Watch::new(Field::DCP);
    for argument in std::env::args_os().skip(1) {
        if argument != "--embedded" {
            return Err(gpuprof::Error::InvalidInput("usage: dcp_watch [--embedded]".into()));
        }
        watch = watch.route(Route::Embedded);
    }
    let watcher = watch.start()?;
    println!("Watching through {}.", watcher.route());
    for reading in watcher.take(5) {
        println!("{}", reading?);
    }
    Ok(())
}
