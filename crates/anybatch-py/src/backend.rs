//! The engine's `Runtime` and `Backend`, answered by `anybatch.training`.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anybatch_memory::pager::{Backing, Limits};
use anybatch_memory::{Gauge, Phase, Profile, host};
use anybatch_metrics::Detection;
use anybatch_run::recipe::Recipe;
use anybatch_run::{Backend, DeviceInfo, Images, Outcome, Rates, Result, Runtime};
use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::in_python;
use crate::images::PyImages;
use crate::pager::{PagerSettings, PyPager, gauge};

#[pyclass(name = "Rates", module = "anybatch._engine", frozen, get_all)]
pub(crate) struct PyRates {
    lr: f64,
    bias_lr: f64,
    momentum: f64,
    ema_decay: f64,
    loss_scale: f64,
}

#[derive(Default)]
pub(crate) struct PyRuntime {
    device: OnceLock<Py<PyAny>>,
}

impl Runtime for PyRuntime {
    fn check_interrupt(&self) -> Result<()> {
        in_python(|py| py.check_signals())
    }

    fn open_device(&self, name: Option<&str>) -> Result<DeviceInfo> {
        in_python(|py| {
            let device = py.import("anybatch.step.device")?.call_method1("choose", (name,))?;
            let unified: bool = device.getattr("unified")?.extract()?;
            let capacity = if unified { None } else { Some(device.call_method0("capacity")?.extract()?) };
            let name = device.call_method0("name")?.extract()?;
            self.device.get_or_init(|| device.unbind());
            Ok(DeviceInfo { name, capacity })
        })
    }

    fn load(&self, recipe: &Recipe, budget: u64, backing: Backing) -> Result<Box<dyn Backend>> {
        let device = self.device.get().expect("a device is opened before a model is loaded");
        let recipe = serde_json::to_string(recipe).expect("a recipe has string keys");
        let (trainer, gpu, watched) = in_python(|py| {
            let gpu = || backing.host.map(|_| device.clone_ref(py));
            gpu().map(|gpu| gpu.call_method1(py, "cap", (budget,))).transpose()?;
            let trainer = py.import("anybatch.training.trainer")?.call_method1("Trainer", (recipe, device))?;
            Ok((trainer.unbind(), gpu(), gpu()))
        })?;
        Ok(Box::new(PyBackend { trainer, gpu, gauge: gauge(watched)?, backing }))
    }
}

struct PyBackend {
    trainer: Py<PyAny>,
    gpu: Option<Py<PyAny>>,
    gauge: Box<dyn Gauge>,
    backing: Backing,
}

impl PyBackend {
    fn settings(&self, limits: Limits, metered: bool) -> PagerSettings {
        PagerSettings { limits, backing: self.backing.clone(), metered }
    }
}

type Candidates<'py> = (PyReadonlyArray2<'py, f32>, PyReadonlyArray1<'py, f32>, PyReadonlyArray1<'py, i64>);

fn detections((boxes, scores, classes): &Candidates<'_>) -> Vec<Detection> {
    let (boxes, scores, classes) = (boxes.as_array(), scores.as_array(), classes.as_array());
    let detection = |index| Detection {
        xyxy: [0, 1, 2, 3].map(|side| boxes[[index, side]]),
        score: scores[index],
        class: classes[index] as u32,
    };
    (0..scores.len()).map(detection).collect()
}

impl Backend for PyBackend {
    fn fresh_tensors(&self) -> Result<Vec<String>> {
        in_python(|py| self.trainer.getattr(py, "fresh_tensors")?.extract(py))
    }

    fn usage(&mut self) -> Result<u64> {
        self.gauge.usage()
    }

    fn peak(&mut self) -> Result<u64> {
        match &self.gpu {
            Some(gpu) => in_python(|py| gpu.call_method0(py, "peak")?.extract(py)),
            None => Ok(host::peak_resident()),
        }
    }

    fn probe(&mut self, image: Arc<Images>, phase: Phase, limits: Limits) -> Result<Profile> {
        in_python(|py| {
            let arguments = (PyImages(image), phase == Phase::Train, self.settings(limits, true));
            let pager = self.trainer.bind(py).call_method1("probe", arguments)?;
            Ok(pager.cast::<PyPager>()?.borrow().0.profile().unwrap_or_default())
        })
    }

    fn adopt(&mut self, limits: Option<Limits>) -> Result<()> {
        let settings = limits.map(|limits| self.settings(limits, false));
        in_python(|py| self.trainer.call_method1(py, "adopt", (settings,)).map(drop))
    }

    fn step(&mut self, images: Arc<Images>, cuts: &[Vec<Range<usize>>], rates: Rates) -> Result<Outcome> {
        let Rates { lr, bias_lr, momentum, ema_decay, loss_scale } = rates;
        let spans = |group: &Vec<Range<usize>>| group.iter().map(|cut| (cut.start, cut.end)).collect::<Vec<_>>();
        let groups: Vec<_> = cuts.iter().map(spans).collect();
        in_python(|py| {
            let arguments = (PyImages(images), groups, PyRates { lr, bias_lr, momentum, ema_decay, loss_scale });
            let (terms, updated): (Bound<'_, PyDict>, bool) =
                self.trainer.bind(py).call_method1("step", arguments)?.extract()?;
            Ok(Outcome { terms: terms.items().extract()?, updated })
        })
    }

    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Vec<Detection>>> {
        in_python(|py| {
            let found: Vec<Candidates<'_>> =
                self.trainer.bind(py).call_method1("predict", (PyImages(images),))?.extract()?;
            Ok(found.iter().map(detections).collect())
        })
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        in_python(|py| self.trainer.call_method1(py, "save", (path.as_os_str(),)).map(drop))
    }
}
