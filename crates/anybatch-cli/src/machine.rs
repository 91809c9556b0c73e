//! What this machine can train on, found without loading PyTorch or starting CUDA.

use std::fmt::Write as _;
use std::num::NonZero;
use std::path::Path;
use std::{env, fs, thread};

use anybatch_core::Bytes;
use anybatch_memory::host;
use anybatch_run::{GpuModel, TorchBuild};
use nvml_wrapper::Device;
use serde::Serialize;

use crate::nvml::nvml;

/// These show a GPU that NVML does not.
const NVIDIA_DRIVER: &str = "/dev/nvidiactl";
const ROCM_DRIVER: &str = "/dev/kfd";
const JETSON: &str = "/etc/nv_tegra_release";
/// CUDA 13 cannot compile for a GPU older than Turing.
const OLDEST_IN_CUDA_13: (u32, u32) = (7, 5);
/// Maxwell, which PyTorch's builds for CUDA 12.6 go back to.
const OLDEST_IN_ANY_BUILD: (u32, u32) = (5, 0);

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Gpu {
    /// What `--devices` calls it.
    pub(crate) index: usize,
    pub(crate) name: String,
    pub(crate) uuid: Option<String>,
    pub(crate) free_bytes: Option<u64>,
    pub(crate) total_bytes: Option<u64>,
    /// Whether its memory is the host's.
    pub(crate) unified: bool,
    /// Major and minor.
    pub(crate) compute_capability: Option<(u32, u32)>,
    /// `None` unless it is in MIG mode.
    pub(crate) mig_instances: Option<Vec<MigInstance>>,
    /// Why PyTorch cannot use this GPU, with the remedy.
    pub(crate) problem: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct MigInstance {
    pub(crate) uuid: String,
    pub(crate) free_bytes: Option<u64>,
    pub(crate) total_bytes: Option<u64>,
}

impl Gpu {
    pub(crate) fn first_mig_instance(&self) -> Option<&MigInstance> {
        self.mig_instances.as_ref()?.first()
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Cpu {
    pub(crate) cores: usize,
    pub(crate) free_bytes: u64,
    pub(crate) total_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Machine {
    pub(crate) cpu: Cpu,
    pub(crate) gpus: Vec<Gpu>,
    /// Why `gpus` may not be all that PyTorch finds.
    pub(crate) unlisted: Option<String>,
    /// Why PyTorch can use no GPU, with the remedy.
    pub(crate) problem: Option<String>,
    pub(crate) cuda_visible_devices: Option<String>,
}

fn mig_instances(device: &Device<'_>) -> Option<Vec<MigInstance>> {
    device.mig_mode().ok().filter(|mode| mode.current != 0)?;
    // The count is of slots, and any of them may be empty.
    let instance = |slot| {
        let instance = device.mig_device_by_index(slot).ok()?;
        let (free_bytes, total_bytes) = instance.memory_info().ok().map(|memory| (memory.free, memory.total)).unzip();
        Some(MigInstance { uuid: instance.uuid().ok()?, free_bytes, total_bytes })
    };
    Some((0..device.mig_device_count().unwrap_or(0)).filter_map(instance).collect())
}

/// The GPUs in the driver's order, and the newest CUDA that it runs: 12,040 for 12.4.
fn ask_driver() -> Result<(Vec<Gpu>, Option<i32>), String> {
    let nvml = nvml().map_err(ToString::to_string)?;
    let gpu = |index: u32| {
        // A card that does not answer keeps its index, so that the others keep theirs.
        let device = nvml.device_by_index(index).ok();
        let memory = device.as_ref().and_then(|device| device.memory_info().ok());
        let capability = device.as_ref().and_then(|device| device.cuda_compute_capability().ok());
        Gpu {
            index: index as usize,
            name: device.as_ref().and_then(|device| device.name().ok()).unwrap_or_else(|| "not answering".into()),
            uuid: device.as_ref().and_then(|device| device.uuid().ok()),
            free_bytes: memory.as_ref().map(|memory| memory.free),
            total_bytes: memory.map(|memory| memory.total),
            unified: false,
            compute_capability: capability.map(|own| (own.major as u32, own.minor as u32)),
            mig_instances: device.as_ref().and_then(mig_instances),
            problem: None,
        }
    };
    let count = nvml.device_count().map_err(|error| error.to_string())?;
    Ok(((0..count).map(gpu).collect(), nvml.sys_cuda_driver_version().ok()))
}

/// `listed` is what NVML says of it, which on most Jetsons is little or nothing.
fn jetson(cpu: &Cpu, listed: Option<&Gpu>) -> Gpu {
    let model = fs::read_to_string("/proc/device-tree/model").unwrap_or_else(|_| "Jetson".into());
    Gpu {
        name: model.trim_end_matches('\0').into(),
        free_bytes: Some(cpu.free_bytes),
        total_bytes: Some(cpu.total_bytes),
        unified: true,
        compute_capability: listed.and_then(|gpu| gpu.compute_capability),
        ..Gpu::default()
    }
}

/// As CUDA reads `CUDA_VISIBLE_DEVICES`: indices or the beginnings of UUIDs, up to the first that names nothing.
fn visible(gpus: &[Gpu], list: &str) -> Vec<Gpu> {
    let named = |word: &str| match word.trim().parse::<usize>() {
        Ok(index) => gpus.get(index),
        Err(_) if word.trim().starts_with("GPU-") => {
            gpus.iter().find(|gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(word.trim())))
        }
        Err(_) => None,
    };
    list.split(',').map_while(named).enumerate().map(|(index, gpu)| Gpu { index, ..gpu.clone() }).collect()
}

/// A driver runs any CUDA of its own major version.
fn mismatch(torch: &TorchBuild, driver: Option<i32>) -> Option<String> {
    let TorchBuild { version, cuda, .. } = torch;
    let Some(cuda) = cuda else {
        return (!torch.is_rocm)
            .then(|| format!("PyTorch {version} was built without CUDA; install a CUDA build of it"));
    };
    let (needed, driver) = (cuda.split('.').next()?.parse::<i32>().ok()?, driver?);
    (driver / 1000 < needed).then(|| {
        let newest = format!("{}.{}", driver / 1000, driver % 1000 / 10);
        format!(
            "the driver runs CUDA up to {newest}, and PyTorch {version} needs {cuda}; update the driver, or install a \
             PyTorch built for CUDA {newest}"
        )
    })
}

/// As far as that follows from the CUDA version. A build's own list of architectures is known once it is imported.
fn lacks_kernels(torch: &TorchBuild, gpu: &Gpu) -> Option<String> {
    let (cuda, capability @ (major, minor)) = (torch.cuda.as_ref()?, gpu.compute_capability?);
    (cuda.split('.').next()?.parse::<u32>().ok()? >= 13 && capability < OLDEST_IN_CUDA_13).then(|| {
        let remedy = if capability < OLDEST_IN_ANY_BUILD {
            "use a newer GPU"
        } else {
            "reinstall torch and torchvision from PyTorch's builds for CUDA 12.6 (cu126)"
        };
        format!(
            "PyTorch {} for CUDA {cuda} has no kernels for the {}, of compute capability {major}.{minor}; {remedy}",
            torch.version, gpu.name
        )
    })
}

fn free_of_total(free: Option<u64>, total: Option<u64>) -> String {
    free.zip(total).map(|(free, total)| format!(", {} free of {}", Bytes(free), Bytes(total))).unwrap_or_default()
}

impl Machine {
    pub(crate) fn inspect(torch: Option<&TorchBuild>) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let cpu = Cpu { cores, free_bytes: host::available(), total_bytes: host::total() };
        let (mut gpus, driver, mut unlisted) = match ask_driver() {
            answer if Path::new(JETSON).exists() => {
                let (listed, driver) = answer.unwrap_or_default();
                (vec![jetson(&cpu, listed.first())], driver, None)
            }
            Ok((gpus, driver)) => (gpus, driver, None),
            Err(error) => {
                let driver = if torch.is_some_and(|torch| torch.is_rocm) { ROCM_DRIVER } else { NVIDIA_DRIVER };
                let why = format!("a GPU's driver is loaded, but NVML does not answer ({error})");
                (Vec::new(), None, Path::new(driver).exists().then_some(why))
            }
        };
        let cuda_visible_devices = env::var("CUDA_VISIBLE_DEVICES").ok();
        match cuda_visible_devices.as_deref() {
            Some("" | "-1") => (gpus, unlisted) = (Vec::new(), None),
            Some(list) if list.contains("MIG-") => {
                (gpus, unlisted) = (Vec::new(), Some("MIG instances are not listed".into()));
            }
            Some(list) => gpus = visible(&gpus, list),
            None => {}
        }
        for gpu in &mut gpus {
            gpu.problem = torch.and_then(|torch| lacks_kernels(torch, gpu));
        }
        let problem =
            torch.filter(|_| !gpus.is_empty() || unlisted.is_some()).and_then(|torch| mismatch(torch, driver));
        Self { cpu, gpus, unlisted, problem, cuda_visible_devices }
    }

    /// The name that a worker opens a GPU by, or why it cannot.
    pub(crate) fn device_name(&self, gpu: &Gpu) -> Result<String, String> {
        let index = gpu.index;
        let first_with_instances = self.gpus.iter().find(|gpu| gpu.first_mig_instance().is_some());
        match (&gpu.mig_instances, gpu.first_mig_instance()) {
            // Within a scheduler's list the order is CUDA's already. On mixed cards it may not be NVML's, so what NVML
            // says of this index is no ground for a refusal.
            _ if self.cuda_visible_devices.is_some() => Ok(format!("cuda:{index}")),
            (None, _) => match &gpu.problem {
                Some(problem) => Err(format!("{problem}, or pass --devices cpu")),
                None => Ok(gpu.uuid.clone().unwrap_or_else(|| format!("cuda:{index}"))),
            },
            (Some(_), None) => Err(format!(
                "GPU {index} is in MIG mode and has no instance; create one with `nvidia-smi mig`, or turn MIG off"
            )),
            // CUDA shows a process the first instance in place of all GPUs, and an instance has a UUID of its own.
            _ if first_with_instances.is_some_and(|first| first.index == index) => Ok("cuda:0".into()),
            (_, Some(MigInstance { uuid, .. })) => Err(format!(
                "GPU {index} is in MIG mode, and CUDA takes only the machine's first instance unless it is told; set \
                 CUDA_VISIBLE_DEVICES={uuid}, and leave out --devices"
            )),
        }
    }

    /// The GPUs behind these names, as far as they are listed.
    pub(crate) fn models(&self, devices: &[String]) -> Vec<GpuModel> {
        let chosen = self.gpus.iter().filter(|gpu| self.device_name(gpu).is_ok_and(|name| devices.contains(&name)));
        chosen.map(|gpu| GpuModel { name: gpu.name.clone(), compute_capability: gpu.compute_capability }).collect()
    }

    /// A line a device, and then what stands in the way.
    pub(crate) fn table(&self) -> String {
        let mut text = String::new();
        for Gpu { index, name, free_bytes, total_bytes, unified, mig_instances, .. } in &self.gpus {
            let shared = if *unified { ", shared with the CPU" } else { "" };
            let mode = if mig_instances.is_some() { ", in MIG mode" } else { "" };
            writeln!(text, "{index:<4} {name}{}{shared}{mode}", free_of_total(*free_bytes, *total_bytes)).ok();
            for MigInstance { uuid, free_bytes, total_bytes } in mig_instances.iter().flatten() {
                writeln!(text, "       {uuid}{}", free_of_total(*free_bytes, *total_bytes)).ok();
            }
        }
        let Cpu { cores, free_bytes, total_bytes } = self.cpu;
        write!(text, "cpu  {cores} cores, {} free of {}", Bytes(free_bytes), Bytes(total_bytes)).ok();
        let none = (self.gpus.is_empty() && self.unlisted.is_none()).then(|| "there is no NVIDIA GPU".to_owned());
        let within =
            self.cuda_visible_devices.as_ref().map(|list| format!("indices are within CUDA_VISIBLE_DEVICES={list}"));
        let mig = self.gpus.iter().any(|gpu| gpu.first_mig_instance().is_some()).then(|| {
            "CUDA takes the first MIG instance and hides whole GPUs; for another, put its UUID in CUDA_VISIBLE_DEVICES"
                .to_owned()
        });
        let problems = self.gpus.iter().map(|gpu| &gpu.problem);
        for note in [&none, &within, &mig, &self.unlisted, &self.problem].into_iter().chain(problems).flatten() {
            write!(text, "\nnote: {note}").ok();
        }
        text
    }
}
