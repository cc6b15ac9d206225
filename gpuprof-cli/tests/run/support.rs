use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::FromRawFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::ptr::null_mut;

use serde_json::Value;
use tempfile::TempDir;

/// A working folder, which is also where temporary files go.
pub struct Folder(pub TempDir);

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// The test program's command line, for these steps.
pub fn program(steps: &str) -> Vec<OsString> {
    let role = sim::role("program");
    [role.get_program()]
        .into_iter()
        .chain(role.get_args())
        .map(OsString::from)
        .chain(steps.split_whitespace().map(OsString::from))
        .collect()
}

/// A shell script in which `"$@"` is the test program.
pub fn script(text: &str) -> Vec<OsString> {
    ["sh", "-c", text, "sh"].map(OsString::from).into_iter().chain(program("")).collect()
}

pub fn end(command: &mut Command) -> Ended {
    wait(command.spawn().unwrap())
}

pub fn wait(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ended { status: output.status, stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// Starts a command and waits for it to print a process id.
pub fn start(command: &mut Command) -> (Child, i32) {
    let (mut child, mut line) = (command.spawn().unwrap(), String::new());
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.trim().parse().unwrap())
}

/// The two ends of a pseudo-terminal: the user's and the program's.
pub fn terminal() -> (File, File) {
    let (mut user, mut program) = (0, 0);
    // SAFETY: the pointers are valid or null, and both descriptors are new.
    unsafe {
        assert_eq!(libc::openpty(&mut user, &mut program, null_mut(), null_mut(), null_mut()), 0);
        (File::from_raw_fd(user), File::from_raw_fd(program))
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn prepare(&self, mut command: Command) -> Command {
        command.current_dir(&self.0).env("TMPDIR", self.0.path());
        // The tests may themselves run under a launcher.
        for name in ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID", "SLURM_NTASKS"]
        {
            command.env_remove(name);
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, options: &str, command: Vec<OsString>) -> Command {
        let mut cli = self.prepare(sim::cli());
        cli.arg("run").args(options.split_whitespace()).arg("--").args(command);
        cli
    }

    /// What a successful run printed on standard error.
    pub fn run(&self, options: &str, command: Vec<OsString>) -> String {
        let ended = end(&mut self.command(options, command));
        assert!(ended.status.success(), "{ended:?}");
        ended.stderr
    }

    pub fn files(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn text(&self, file: &str) -> String {
        std::fs::read_to_string(self.0.path().join(file)).unwrap()
    }

    pub fn trace(&self, file: &str) -> Value {
        serde_json::from_str(&self.text(file)).unwrap()
    }

    /// The sorted names of a trace's events of one category.
    pub fn events(&self, file: &str, category: &str) -> Vec<String> {
        let trace = self.trace(file);
        let events = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == category);
        let mut names: Vec<_> = events.map(|event| event["name"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    }

    pub fn kernels(&self, file: &str) -> Vec<String> {
        self.events(file, "kernel")
    }
}
