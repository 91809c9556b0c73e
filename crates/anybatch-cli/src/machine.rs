//! What this machine can train on, found without loading PyTorch or starting CUDA.

use std::fmt::Write as _;
use std::num::NonZero;
use std::path::Path;
use std::{env, fs, thread};

use anybatch_memory::{Bytes, host};
use anybatch_run::TorchBuild;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::Serialize;

/// These show a GPU that NVML does not.
const NVIDIA_DRIVER: &str = "/dev/nvidiactl";
const ROCM_DRIVER: &str = "/dev/kfd";
const JETSON: &str = "/etc/nv_tegra_release";

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Gpu {
    /// What `--devices` calls it.
    pub(crate) index: usize,
    pub(crate) name: String,
    pub(crate) uuid: Option<String>,
    pub(crate) free_bytes: Option<u64>,
    pub(crate) total_bytes: Option<u64>,
    /// Whether its memory is the host's.
    pub(crate) unified: bool,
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

/// The GPUs in the driver's order, and the newest CUDA that it runs: 12,040 for 12.4.
fn ask_driver() -> Result<(Vec<Gpu>, Option<i32>), NvmlError> {
    let nvml = Nvml::init()?;
    let gpu = |index: u32| {
        // A card that does not answer keeps its index, so that the others keep theirs.
        let device = nvml.device_by_index(index).ok();
        let memory = device.as_ref().and_then(|device| device.memory_info().ok());
        Gpu {
            index: index as usize,
            name: device.as_ref().and_then(|device| device.name().ok()).unwrap_or_else(|| "not answering".into()),
            uuid: device.as_ref().and_then(|device| device.uuid().ok()),
            free_bytes: memory.as_ref().map(|memory| memory.free),
            total_bytes: memory.map(|memory| memory.total),
            unified: false,
        }
    };
    Ok(((0..nvml.device_count()?).map(gpu).collect(), nvml.sys_cuda_driver_version().ok()))
}

fn jetson(cpu: &Cpu) -> Gpu {
    let model = fs::read_to_string("/proc/device-tree/model").unwrap_or_else(|_| "Jetson".into());
    let (free_bytes, total_bytes) = (Some(cpu.free_bytes), Some(cpu.total_bytes));
    Gpu { index: 0, name: model.trim_end_matches('\0').into(), uuid: None, free_bytes, total_bytes, unified: true }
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

impl Machine {
    pub(crate) fn inspect(torch: Option<&TorchBuild>) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let cpu = Cpu { cores, free_bytes: host::available(), total_bytes: host::total() };
        let (mut gpus, driver, mut unlisted) = match ask_driver() {
            answer if Path::new(JETSON).exists() => {
                (vec![jetson(&cpu)], answer.ok().and_then(|(_, driver)| driver), None)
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
        let problem =
            torch.filter(|_| !gpus.is_empty() || unlisted.is_some()).and_then(|torch| mismatch(torch, driver));
        Self { cpu, gpus, unlisted, problem, cuda_visible_devices }
    }

    /// A line a device, and then what stands in the way.
    pub(crate) fn table(&self) -> String {
        let mut text = String::new();
        for Gpu { index, name, free_bytes, total_bytes, unified, .. } in &self.gpus {
            let memory =
                free_bytes.zip(*total_bytes).map(|(free, total)| format!(", {} free of {}", Bytes(free), Bytes(total)));
            let shared = if *unified { ", shared with the CPU" } else { "" };
            writeln!(text, "{index:<4} {name}{}{shared}", memory.unwrap_or_default()).ok();
        }
        let Cpu { cores, free_bytes, total_bytes } = self.cpu;
        write!(text, "cpu  {cores} cores, {} free of {}", Bytes(free_bytes), Bytes(total_bytes)).ok();
        let none = (self.gpus.is_empty() && self.unlisted.is_none()).then(|| "there is no NVIDIA GPU".to_owned());
        let within =
            self.cuda_visible_devices.as_ref().map(|list| format!("indices are within CUDA_VISIBLE_DEVICES={list}"));
        for note in [&none, &within, &self.unlisted, &self.problem].into_iter().flatten() {
            write!(text, "\nnote: {note}").ok();
        }
        text
    }
}
