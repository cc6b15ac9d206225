//! The driver's rule for who may use the counters, as its open kernel module has it from 515 to 615.

use super::Verdict;
use crate::diagnosis::Cause;
use crate::diagnosis::host::{Container, Host};
use crate::diagnosis::snapshot::{Attempt, What};

/// A Linux capability, by its bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    SysAdmin = 21,
    Perfmon = 38,
}

impl Privilege {
    /// The narrowest capability that the driver takes for all of `attempts`.
    pub fn least(host: &Host<'_>, attempts: &[&Attempt]) -> Self {
        let whole_device = attempts.iter().any(|attempt| attempt.what.is_watch());
        let takes_perfmon = host.driver_branch().is_some_and(|branch| branch >= 565);
        if takes_perfmon && !(whole_device && host.has_mig()) { Self::Perfmon } else { Self::SysAdmin }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::SysAdmin => "SYS_ADMIN",
            Self::Perfmon => "PERFMON",
        }
    }

    /// Whether `set` holds this capability, or the wider one.
    pub fn is_met_by(self, set: u64) -> bool {
        set & (1 << self as u32 | 1 << Self::SysAdmin as u32) != 0
    }
}

/// Why the driver refused `attempt`. Nothing, if by its rule it should not have.
pub(super) fn refusal(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    // Under WSL2 it is the Windows driver that decides.
    if host.wsl {
        return Some(Cause::WslCountersDisabled.proven());
    }
    let needed = Privilege::least(host, &[attempt]);
    let node = host.capability_node.as_deref().and_then(|node| host.opening(node));
    let capable = !host.user_namespace && host.effective.is_some_and(|set| needed.is_met_by(set));
    if host.restricted == Some(false) || capable || node == Some("ok") {
        return None;
    }
    // Where causes overlap, the first is the one whose remedy would work.
    let cause = match host.container {
        _ if host.restricted == Some(true) && host.option_file.is_some() => Cause::ModuleOptionNotLoaded,
        _ if host.user_namespace => Cause::UserNamespace,
        Some(Container::Docker | Container::Podman | Container::Kubernetes) => match host.bounding {
            Some(set) if needed.is_met_by(set) => Cause::CapabilityNotEffective,
            _ => Cause::CapabilityNotGranted,
        },
        _ if node.is_some() => Cause::CapabilityNodeUnreadable,
        _ => Cause::AdminOnly,
    };
    Some(cause.proven_if(host.restricted.is_some() && host.effective.is_some()))
}

/// As [`refusal`], for a status that has other causes too: the privilege must be needed, and be seen to be missing.
pub fn likely_refusal(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let needed = match attempt.what {
        What::Counters => true,
        What::WatchEmbedded => host.has_mig() || !host.all_have_gpm(),
        What::Trace | What::Catalog | What::WatchStandalone | What::WatchNvml => false,
    };
    let observed = host.effective.is_some() || host.user_namespace || host.wsl;
    Some(refusal(host, attempt).filter(|_| needed && observed)?.cause.likely())
}
