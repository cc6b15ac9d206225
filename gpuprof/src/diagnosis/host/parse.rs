//! Reads the kernel's and the driver's text files. Text that makes no sense gives nothing.

use crate::diagnosis::snapshot::known;

/// The value in a line of the form `key: value`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.trim_start().strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// The first word of two or three numbers joined by dots, which is how both wordings give the driver's version.
pub fn dotted_number(text: &str) -> Option<&str> {
    text.lines().next()?.split_whitespace().find(|word| (2..=3).contains(&numbers(word).len()))
}

/// The parts of a version, or none unless all are numbers.
pub fn numbers(version: &str) -> Vec<u32> {
    version.trim().split('.').map(|part| part.parse().ok()).collect::<Option<_>>().unwrap_or_default()
}

/// Whether a `uid_map` is that of the initial user namespace.
pub fn is_identity(uid_map: &str) -> bool {
    uid_map.split_whitespace().eq(["0", "0", "4294967295"])
}

/// Whether a line of `mountinfo` is the tmpfs that NVIDIA's container runtime lays over the driver's folder.
pub fn is_driver_tmpfs(line: &str) -> bool {
    line.split_once(" - ").is_some_and(|(mount, source)| {
        mount.split_whitespace().nth(4) == Some(known::DRIVER)
            && source.split_whitespace().next() == Some("tmpfs")
    })
}

/// The device node that a file of `/proc/driver/nvidia/capabilities` stands for.
pub fn capability_node(text: &str) -> Option<String> {
    let minor: u32 = field(text, "DeviceFileMinor")?.parse().ok()?;
    Some(format!("/dev/nvidia-caps/nvidia-cap{minor}"))
}

/// The last value that a `modprobe.d` file gives to the option that restricts profiling.
pub fn module_option(text: &str) -> Option<u32> {
    let text = text.replace("\r\n", "\n").replace("\\\n", "");
    let settings = text.lines().flat_map(|line| {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        // Debian renames the module.
        let names = ["nvidia", "nvidia_current", "nvidia_current_open"];
        let is_ours = words.next() == Some("options")
            && words.next().is_some_and(|module| names.contains(&module.replace('-', "_").as_str()));
        words.filter(move |_| is_ours)
    });
    let mut values = settings.filter_map(|setting| {
        let setting = setting.replace('"', "");
        let value = setting.strip_prefix(known::MODULE_OPTION)?.strip_prefix('=')?;
        value.strip_prefix("0x").map_or_else(|| value.parse(), |hex| u32::from_str_radix(hex, 16)).ok()
    });
    values.next_back()
}
