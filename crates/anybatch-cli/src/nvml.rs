//! NVIDIA's management library, which answers without starting CUDA.

use std::process;
use std::sync::OnceLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

/// Starting it looks up hundreds of symbols and wakes every GPU, so one handle serves the process.
pub(crate) fn nvml() -> Result<&'static Nvml, &'static NvmlError> {
    static NVML: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();
    NVML.get_or_init(Nvml::init).as_ref()
}

/// All that this process holds on the GPU `GPU-…`, with its CUDA context.
///
/// `None` where NVML does not list this process, as in another PID namespace, or gives no figure for it, as under WSL.
pub fn process_gpu_bytes(uuid: &str) -> Option<u64> {
    let nvml = nvml().ok()?;
    // CUDA's UUIDs have no prefix, so the caller cannot tell a MIG instance from a GPU.
    let device = nvml.device_by_uuid(uuid).or_else(|_| nvml.device_by_uuid(uuid.replacen("GPU-", "MIG-", 1))).ok()?;
    let own = device.running_compute_processes().ok()?.into_iter().find(|each| each.pid == process::id())?;
    match own.used_gpu_memory {
        // A context alone takes memory, so zero is a driver that does not count.
        UsedGpuMemory::Used(0) | UsedGpuMemory::Unavailable => None,
        UsedGpuMemory::Used(bytes) => Some(bytes),
    }
}
