//! One view of the driver's many ways to launch.

use std::cell::OnceCell;
use std::fmt;
use std::sync::Arc;

use cupti_sys::{
    CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch as GRAPH, CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz as GRAPH_PTSZ,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel as COOPERATIVE,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz as COOPERATIVE_PTSZ,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernelMultiDevice as MULTI_DEVICE,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel as KERNEL,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz as KERNEL_PTSZ,
    CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx as EX, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz as EX_PTSZ,
    CUpti_CallbackData, CUpti_driver_api_trace_cbid, cuGraphLaunch_params, cuLaunchCooperativeKernel_params,
    cuLaunchCooperativeKernelMultiDevice_params, cuLaunchKernel_params, cuLaunchKernelEx_params,
};

use super::event::text;
use super::{ApiCall, Context, Stream, names};

pub(super) const IDS: [CUpti_driver_api_trace_cbid; 9] =
    [KERNEL, KERNEL_PTSZ, EX, EX_PTSZ, COOPERATIVE, COOPERATIVE_PTSZ, GRAPH, GRAPH_PTSZ, MULTI_DEVICE];

/// How work was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LaunchKind {
    /// `cuLaunchKernel` or `cuLaunchKernelEx`.
    Kernel,
    /// `cuLaunchCooperativeKernel`.
    Cooperative,
    /// `cuLaunchCooperativeKernelMultiDevice`. The launch describes the first GPU's part.
    MultiDevice,
    /// `cuGraphLaunch`. The graph's kernels have no callbacks of their own.
    Graph,
}

#[derive(Clone, Copy)]
struct Shape {
    grid: [u32; 3],
    block: [u32; 3],
    shared_memory: u32,
}

/// A launch of a kernel or a graph.
pub struct Launch<'a> {
    data: &'a CUpti_CallbackData,
    kind: LaunchKind,
    shape: Option<Shape>,
    stream: Stream,
    demangled: OnceCell<Arc<str>>,
}

impl<'a> Launch<'a> {
    /// `call` is a driver call. There is no launch where the program passed null for its description.
    #[inline]
    pub(super) fn new(call: &ApiCall<'a>) -> Option<Self> {
        // NVIDIA's structs name these fields alike.
        macro_rules! read {
            ($kind:ident, $params:expr) => {{
                let p = $params;
                let grid = [p.gridDimX, p.gridDimY, p.gridDimZ];
                let block = [p.blockDimX, p.blockDimY, p.blockDimZ];
                (LaunchKind::$kind, Some(Shape { grid, block, shared_memory: p.sharedMemBytes }), p.hStream)
            }};
        }
        let id = cupti_sys::CUpti_driver_api_trace_cbid_enum(call.id);
        let params = call.raw_params();
        // SAFETY: each id's parameters have the type that they are cast to, and a per-thread-stream twin has the same
        // layout. The pointers within are the program's own arguments, which the driver is about to read as well.
        let (kind, shape, stream) = unsafe {
            match id {
                KERNEL | KERNEL_PTSZ => read!(Kernel, params.cast::<cuLaunchKernel_params>().as_ref()?),
                EX | EX_PTSZ => {
                    read!(Kernel, params.cast::<cuLaunchKernelEx_params>().as_ref()?.config.as_ref()?)
                }
                COOPERATIVE | COOPERATIVE_PTSZ => {
                    read!(Cooperative, params.cast::<cuLaunchCooperativeKernel_params>().as_ref()?)
                }
                MULTI_DEVICE => {
                    let all = params.cast::<cuLaunchCooperativeKernelMultiDevice_params>().as_ref();
                    read!(MultiDevice, all.filter(|all| all.numDevices > 0)?.launchParamsList.as_ref()?)
                }
                GRAPH | GRAPH_PTSZ => {
                    (LaunchKind::Graph, None, params.cast::<cuGraphLaunch_params>().as_ref()?.hStream)
                }
                _ => return None,
            }
        };
        let stream = Stream::new(stream, matches!(id, KERNEL_PTSZ | EX_PTSZ | COOPERATIVE_PTSZ | GRAPH_PTSZ));
        Some(Self { data: call.data, kind, shape, stream, demangled: OnceCell::new() })
    }

    /// How the work was launched.
    pub fn kind(&self) -> LaunchKind {
        self.kind
    }

    /// The kernel's demangled name, or `(graph)`. Only the first sight of a C++ name allocates.
    pub fn kernel_name(&self) -> &str {
        let mangled = self.mangled_name();
        if names::is_mangled(mangled) {
            self.demangled.get_or_init(|| names::shared(mangled))
        } else {
            mangled
        }
    }

    /// [`kernel_name`](Self::kernel_name), to keep.
    pub(crate) fn shared_name(&self) -> Arc<str> {
        names::shared(self.mangled_name())
    }

    /// The kernel's symbol, as it stands in its module.
    pub fn mangled_name(&self) -> &'a str {
        match self.kind {
            // `symbolName` has held garbage for anything but the launch of one kernel.
            LaunchKind::Graph => "(graph)",
            LaunchKind::MultiDevice => "(multi-device kernel)",
            // SAFETY: for these launches CUPTI gives null or a C string that outlives the callback.
            LaunchKind::Kernel | LaunchKind::Cooperative => unsafe { text(self.data.symbolName) },
        }
    }

    /// Blocks in x, y and z. A graph has none.
    pub fn grid(&self) -> Option<[u32; 3]> {
        Some(self.shape?.grid)
    }

    /// Threads of a block in x, y and z. A graph has none.
    pub fn block(&self) -> Option<[u32; 3]> {
        Some(self.shape?.block)
    }

    /// Dynamic shared memory of a block. A graph has none.
    pub fn shared_memory_bytes(&self) -> Option<u32> {
        Some(self.shape?.shared_memory)
    }

    /// The stream that the work goes to.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// The launching thread's current context.
    pub fn context(&self) -> Option<Context> {
        Context::new(self.data.context)
    }

    /// A number that the launch shares with its records in a trace.
    pub fn correlation_id(&self) -> u32 {
        self.data.correlationId
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("kind", &self.kind)
            .field("kernel_name", &self.kernel_name())
            .field("grid", &self.grid())
            .field("block", &self.block())
            .field("shared_memory_bytes", &self.shared_memory_bytes())
            .field("stream", &self.stream)
            .finish_non_exhaustive()
    }
}
