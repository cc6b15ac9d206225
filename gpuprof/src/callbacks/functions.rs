//! The driver and runtime functions that the loaded CUPTI can report, by name.

use std::ffi::CStr;
use std::sync::OnceLock;

use cupti_sys::{CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_SUCCESS};

use crate::load::Cupti;
use crate::{Error, Result};

/// Above every release's ids: CUDA 13.0 has about 830.
const ID_LIMIT: u32 = 2048;

pub(super) struct Function {
    /// Domain and id.
    pub call: (u32, u32),
    pub name: String,
}

pub(super) fn all(cupti: &Cupti) -> &'static [Function] {
    static ALL: OnceLock<Vec<Function>> = OnceLock::new();
    ALL.get_or_init(|| {
        // Not through `call!`: most ids are expected to fail, and would flood the call log.
        let Ok(get_name) = &cupti.cuptiGetCallbackName else { return Vec::new() };
        let domains = [CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API].into_iter();
        let ids = domains.flat_map(|domain| (1..ID_LIMIT).map(move |id| (domain, id)));
        ids.filter_map(|(domain, id)| {
            let mut name = std::ptr::null();
            // SAFETY: the pointer is valid, and a name that comes back is a static C string.
            let name = unsafe {
                (get_name(domain, id, &mut name) == CUPTI_SUCCESS && !name.is_null())
                    .then(|| CStr::from_ptr(name))
            };
            Some(Function { call: (domain.0, id), name: name?.to_string_lossy().into_owned() })
        })
        .filter(|function| function.name.starts_with("cu") || function.name.starts_with("__cu"))
        .collect()
    })
}

/// The ids of a function, in all its versions.
pub(super) fn named(cupti: &Cupti, name: &str) -> Result<Vec<(u32, u32)>> {
    let calls: Vec<_> =
        all(cupti).iter().filter(|function| is_form_of(&function.name, name)).map(|f| f.call).collect();
    if calls.is_empty() {
        return Err(Error::InvalidInput(format!("CUPTI knows no driver or runtime function named {name:?}")));
    }
    Ok(calls)
}

/// Whether `full` is `name`, followed by nothing but suffixes such as `_v2` and `_ptsz`.
fn is_form_of(full: &str, name: &str) -> bool {
    let is_suffix = |part: &str| {
        matches!(part, "ptsz" | "ptds")
            || part.strip_prefix('v').is_some_and(|digits| digits.parse::<u32>().is_ok())
    };
    full.eq_ignore_ascii_case(name)
        || full.rsplit_once('_').is_some_and(|(stem, suffix)| is_suffix(suffix) && is_form_of(stem, name))
}

#[cfg(test)]
mod tests {
    use super::is_form_of;

    #[test]
    fn a_name_covers_its_versions_and_no_other_function() {
        assert!(is_form_of("cuMemcpyHtoD_v2_ptds", "cumemcpyhtod"));
        assert!(is_form_of("cudaMalloc_v3020", "cudaMalloc"));
        assert!(is_form_of("cuMemAlloc_v2", "cuMemAlloc_v2"));
        assert!(!is_form_of("cuMemAlloc", "cuMemAlloc_v2"));
        assert!(!is_form_of("cuMemAllocHost_v2", "cuMemAlloc"));
    }
}
