//! A CUDA program with no gpuprof in it, which does what its arguments say.

use std::time::Duration;

use cudarc::driver::sys::CUstreamCaptureMode;

use crate::common::Vectors;

pub fn run() {
    if std::env::args().len() == 3 {
        // As a launcher does that only counts the GPUs.
        return cudarc::driver::result::init().unwrap();
    }
    if std::env::args().any(|step| step == "driver") {
        tear_down_at_exit();
    }
    let mut vectors = Vectors::new().unwrap();
    for step in std::env::args().skip(3) {
        let (step, number) =
            step.split_once(':').map_or((&*step, 1), |(step, number)| (step, number.parse().unwrap()));
        match step {
            "add" => (0..number).for_each(|_| vectors.add().unwrap()),
            "sub" => (0..number).for_each(|_| vectors.subtract().unwrap()),
            "nvtx" => sim::nvtx::range("step", || sim::nvtx::range("\"inner\"", || vectors.add().unwrap())),
            "sleep" => std::thread::sleep(Duration::from_millis(number)),
            "hang" => {
                // Long enough for the work so far to be delivered, also on a loaded machine.
                std::thread::sleep(Duration::from_secs(2));
                println!("{}", std::process::id());
                std::thread::sleep(Duration::from_secs(100));
            }
            "exit" => std::process::exit(number as i32),
            "driver" => {}
            "capture" => {
                let stream = vectors.stream.context().new_stream().unwrap();
                stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
                std::mem::forget(stream);
            }
            "fork" => fork_and_exit(),
            "sigwait" => take_a_signal_by_waiting(),
            other => panic!("no step is named {other}"),
        }
    }
}

/// Stands for the exit handlers that the driver registers after the injection: nothing works once they have run.
fn tear_down_at_exit() {
    extern "C" fn tear_down() {
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(0) };
    }
    cudarc::driver::result::init().unwrap();
    // SAFETY: the function does not unwind.
    unsafe { libc::atexit(tear_down) };
}

fn fork_and_exit() {
    let mut status = -1;
    // SAFETY: the child only runs the exit handlers, which is what is under test.
    unsafe {
        match libc::fork() {
            0 => libc::exit(0),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
}

/// It would die of the signal if any other thread could take it.
fn take_a_signal_by_waiting() {
    // SAFETY: all zeros is the empty set, and the pointers are valid.
    unsafe {
        let (mut set, mut signal) = (std::mem::zeroed(), 0);
        libc::sigaddset(&mut set, libc::SIGUSR1);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        libc::kill(libc::getpid(), libc::SIGUSR1);
        std::thread::sleep(Duration::from_millis(200));
        libc::sigwait(&set, &mut signal);
    }
}
