//! A summary as text.

use std::fmt;
use std::time::Duration;

use super::{Row, Summary};
use crate::trace::info::warning;

const ROWS: usize = 20;
const NAME_WIDTH: usize = 64;
const MAX_INDENT: usize = 16;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        let several_processes = self.gpus.iter().any(|gpu| gpu.pid != self.gpus[0].pid);
        let gpus = self.gpus.iter().map(|gpu| {
            let process = if several_processes { format!("Process {}, ", gpu.pid) } else { String::new() };
            let name = gpu.name.as_ref().map(|name| format!(" ({})", printable(name))).unwrap_or_default();
            let percent = 100.0 * gpu.busy.as_secs_f64() / (gpu.busy + gpu.idle).as_secs_f64().max(1e-9);
            let (device, busy, idle) = (gpu.device, time(gpu.busy), time(gpu.idle));
            format!("{process}GPU {device}{name}: busy {busy} ({percent:.1}%), idle {idle}")
        });
        parts.push(if self.gpus.is_empty() { "No GPU work was recorded.".into() } else { lines(gpus) });
        for (title, rows) in
            [("kernel", &self.kernels), ("transfer", &self.transfers), ("scope", &self.scopes)]
        {
            if !rows.is_empty() {
                parts.push(table(title, rows, f.alternate()));
            }
        }
        parts.extend(warning(&self.losses, self.cut_short));
        f.write_str(&parts.join("\n\n"))
    }
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

fn table(title: &str, rows: &[Row], whole: bool) -> String {
    // The largest rows, in their own order. A scope is no smaller than one inside it, and comes first, so the tree holds.
    let mut shown: Vec<_> = (0..rows.len()).collect();
    shown.sort_by_key(|&at| std::cmp::Reverse(rows[at].total));
    shown.truncate(if whole { rows.len() } else { ROWS });
    shown.sort_unstable();

    let line = |[share, total, count, mean, p50, p99]: [&str; 6], rest: &str| {
        format!("{share:>6} {total:>10} {count:>9} {mean:>10} {p50:>10} {p99:>10}  {rest}")
    };
    let header = line(["share", "total", "count", "mean", "p50", "p99"], title);
    let body = shown.iter().map(|&at| {
        let row = &rows[at];
        let name = if whole { printable(&row.name) } else { shorten(&row.name, title == "kernel") };
        let bandwidth = row.bytes_per_second().map(bandwidth).unwrap_or_default();
        let rest = format!("{}{name}{bandwidth}", "  ".repeat(row.depth.min(MAX_INDENT)));
        let (share, count) = (format!("{:.1}%", 100.0 * row.share), row.count.to_string());
        line([&share, &time(row.total), &count, &time(row.mean), &time(row.p50), &time(row.p99)], &rest)
    });
    let more =
        (shown.len() < rows.len()).then(|| line([""; 6], &format!("and {} more", rows.len() - shown.len())));
    lines(std::iter::once(header).chain(body).chain(more))
}

fn time(duration: Duration) -> String {
    match duration.as_nanos() as f64 {
        ns @ ..1e3 => format!("{ns} ns"),
        ns @ ..1e6 => format!("{:.2} us", ns / 1e3),
        ns @ ..1e9 => format!("{:.2} ms", ns / 1e6),
        ns => format!("{:.2} s", ns / 1e9),
    }
}

fn bandwidth(bytes_per_second: f64) -> String {
    match bytes_per_second {
        rate @ ..1e9 => format!(", {:.2} MB/s", rate / 1e6),
        rate => format!(", {:.2} GB/s", rate / 1e9),
    }
}

/// A name must not start a line of its own, or steer the terminal.
fn printable(name: &str) -> String {
    name.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// A long C++ name loses what says least: its return type, then its namespaces, then its end.
fn shorten(name: &str, is_kernel: bool) -> String {
    let mut name = printable(name);
    if is_kernel && name.len() > NAME_WIDTH {
        let bare = name.strip_prefix("void ").unwrap_or(&name).replace("(anonymous namespace)::", "");
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        name = bare
            .split_inclusive("::")
            .map(|part| part.strip_suffix("::").map_or(part, |part| part.trim_end_matches(is_word)))
            .collect();
    }
    match name.char_indices().nth(NAME_WIDTH) {
        Some(_) => name.chars().take(NAME_WIDTH - 3).chain("...".chars()).collect(),
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::shorten;

    #[test]
    fn names_fit_one_line_and_keep_what_tells_them_apart() {
        let long =
            "void at::native::(anonymous namespace)::elementwise_kernel<4, at::native::Add<c10::Half> >(int)";
        assert_eq!(shorten(long, true), "elementwise_kernel<4, Add<Half> >(int)");
        assert_eq!(shorten("ns::short", true), "ns::short");
        assert_eq!(shorten("a\nb\x1b[2J", false), "a\\nb\\u{1b}[2J");
        assert_eq!(shorten(&"é".repeat(5000), false).chars().count(), 64);
    }
}
