//! What a callback is told.

use std::ffi::{CStr, c_char, c_void};
use std::fmt;

use cupti_sys::*;

use super::Launch;

bitflags::bitflags! {
    /// Families of events.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[doc(alias = "CUpti_CallbackDomain")]
    pub struct Domains: u32 {
        /// Calls of the driver API, `cu*`.
        const DRIVER = 1 << CUPTI_CB_DOMAIN_DRIVER_API.0;
        /// Calls of the runtime API, `cuda*`.
        const RUNTIME = 1 << CUPTI_CB_DOMAIN_RUNTIME_API.0;
        /// Contexts, streams, modules and graphs coming and going.
        const RESOURCE = 1 << CUPTI_CB_DOMAIN_RESOURCE.0;
        /// Finished waits for a stream or a context.
        const SYNCHRONIZE = 1 << CUPTI_CB_DOMAIN_SYNCHRONIZE.0;
    }
}

/// A CUDA context, as the address of its `CUcontext`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(usize);

impl Context {
    pub(crate) fn new(raw: CUcontext) -> Option<Self> {
        (!raw.is_null()).then_some(Self(raw as usize))
    }

    /// The `CUcontext`, which may have been destroyed since.
    pub fn as_raw<T>(self) -> *mut T {
        self.0 as *mut T
    }
}

/// A CUDA stream, as the address of its `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(usize);

impl Stream {
    /// The default stream that all threads share.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's own default stream.
    pub const PER_THREAD: Self = Self(2);

    /// A null handle means the default stream, and which one that is depends on the function that was called.
    pub(super) fn new(raw: CUstream, per_thread: bool) -> Self {
        match raw as usize {
            0 if per_thread => Self::PER_THREAD,
            0 => Self::LEGACY,
            address => Self(address),
        }
    }

    /// The `CUstream`, which may have been destroyed since.
    pub fn as_raw<T>(self) -> *mut T {
        self.0 as *mut T
    }
}

/// Something that CUDA did.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A driver function was entered or is returning.
    Driver(ApiCall<'a>),
    /// A runtime function was entered or is returning.
    Runtime(ApiCall<'a>),
    /// A resource came or is going.
    Resource(Resource),
    /// A wait ended.
    Synchronize(Synchronize),
}

impl Event<'_> {
    /// # Safety
    ///
    /// `data` is what CUPTI passed with this domain and id, and outlives the event.
    #[inline]
    pub(super) unsafe fn new(domain: CUpti_CallbackDomain, id: u32, data: *const c_void) -> Option<Self> {
        // SAFETY: each domain's data has the type that it is cast to.
        Some(unsafe {
            match domain {
                CUPTI_CB_DOMAIN_DRIVER_API => Self::Driver(ApiCall { data: &*data.cast(), id, driver: true }),
                CUPTI_CB_DOMAIN_RUNTIME_API => {
                    Self::Runtime(ApiCall { data: &*data.cast(), id, driver: false })
                }
                CUPTI_CB_DOMAIN_RESOURCE => Self::Resource(Resource::new(id, &*data.cast())),
                CUPTI_CB_DOMAIN_SYNCHRONIZE => Self::Synchronize(Synchronize::new(id, &*data.cast())?),
                _ => return None,
            }
        })
    }
}

/// Which end of a call a callback is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    /// The function has not run yet.
    Enter,
    /// The function is about to return.
    Exit,
}

/// A call of a driver or runtime function.
#[doc(alias = "CUpti_CallbackData")]
pub struct ApiCall<'a> {
    pub(super) data: &'a CUpti_CallbackData,
    pub(super) id: u32,
    driver: bool,
}

impl<'a> ApiCall<'a> {
    /// The function's name, such as `cuMemAlloc_v2`.
    pub fn function(&self) -> &'a str {
        // SAFETY: CUPTI gives null or a static C string.
        unsafe { text(self.data.functionName) }
    }

    /// Whether this is the call's entry or its exit.
    #[inline]
    pub fn site(&self) -> Site {
        if self.data.callbackSite == CUPTI_API_ENTER { Site::Enter } else { Site::Exit }
    }

    /// A number that the call's entry, its exit and its records in a trace share.
    #[inline]
    pub fn correlation_id(&self) -> u32 {
        self.data.correlationId
    }

    /// The thread's current context, if it has one.
    pub fn context(&self) -> Option<Context> {
        Context::new(self.data.context)
    }

    /// At exit, the `CUresult` or `cudaError_t` that the function returns; 0 is success.
    pub fn status(&self) -> Option<i32> {
        const NO_STATUS: [&str; 3] = ["cudaGetErrorName", "cudaGetErrorString", "cudaCreateChannelDesc"];
        if self.site() == Site::Enter
            || !self.driver && NO_STATUS.iter().any(|name| self.function().starts_with(name))
        {
            return None;
        }
        // SAFETY: at exit this is null or points at the return value, which is a C enum.
        unsafe { self.data.functionReturnValue.cast::<i32>().as_ref() }.copied()
    }

    /// What is launched, if this is one of the driver's launch functions.
    #[inline]
    pub fn launch(&self) -> Option<Launch<'a>> {
        if self.driver { Launch::new(self) } else { None }
    }

    /// The arguments, as CUPTI's `<function>_params` struct. The pointer is valid only during the callback.
    pub fn raw_params(&self) -> *const c_void {
        self.data.functionParams
    }
}

impl fmt::Debug for ApiCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiCall")
            .field("function", &self.function())
            .field("site", &self.site())
            .field("correlation_id", &self.correlation_id())
            .field("status", &self.status())
            .finish_non_exhaustive()
    }
}

/// # Safety
///
/// `pointer` is null, or a C string that lives for `'a`.
pub(super) unsafe fn text<'a>(pointer: *const c_char) -> &'a str {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.and_then(|text| text.to_str().ok()).unwrap_or("(unknown)")
}

/// A change in what the driver holds. An event named `Destroying` or `Unloading` comes while the thing still exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Resource {
    ContextCreated(Context),
    ContextDestroying(Context),
    StreamCreated(Context, Stream),
    StreamDestroying(Context, Stream),
    ModuleLoaded(Context),
    ModuleUnloading(Context),
    GraphCreated,
    GraphDestroying,
    /// Any other event, by its `CUpti_CallbackIdResource`.
    Other(u32),
}

impl Resource {
    fn new(id: u32, data: &CUpti_ResourceData) -> Self {
        // SAFETY: the union has one member, which stream events set.
        let stream = || Stream::new(unsafe { data.resourceHandle.stream }, false);
        match (CUpti_CallbackIdResource(id), Context::new(data.context)) {
            (CUPTI_CBID_RESOURCE_CONTEXT_CREATED, Some(context)) => Self::ContextCreated(context),
            (CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING, Some(context)) => Self::ContextDestroying(context),
            (CUPTI_CBID_RESOURCE_STREAM_CREATED, Some(context)) => Self::StreamCreated(context, stream()),
            (CUPTI_CBID_RESOURCE_STREAM_DESTROY_STARTING, Some(context)) => {
                Self::StreamDestroying(context, stream())
            }
            (CUPTI_CBID_RESOURCE_MODULE_LOADED, Some(context)) => Self::ModuleLoaded(context),
            (CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING, Some(context)) => Self::ModuleUnloading(context),
            (CUPTI_CBID_RESOURCE_GRAPH_CREATED, _) => Self::GraphCreated,
            (CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, _) => Self::GraphDestroying,
            _ => Self::Other(id),
        }
    }
}

/// What a thread has finished waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Synchronize {
    /// One stream's work.
    Stream(Context, Stream),
    /// All of a context's work.
    Context(Context),
}

impl Synchronize {
    fn new(id: u32, data: &CUpti_SynchronizeData) -> Option<Self> {
        let context = Context::new(data.context)?;
        match CUpti_CallbackIdSync(id) {
            CUPTI_CBID_SYNCHRONIZE_STREAM_SYNCHRONIZED => {
                Some(Self::Stream(context, Stream::new(data.stream, false)))
            }
            CUPTI_CBID_SYNCHRONIZE_CONTEXT_SYNCHRONIZED => Some(Self::Context(context)),
            _ => None,
        }
    }
}
