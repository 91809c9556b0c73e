//! The engine's `Runtime` and `Backend`, answered by `anybatch.training`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anybatch_core::{Error, Result};
use anybatch_dataset::Size;
use anybatch_memory::pager::{Backing, Limits};
use anybatch_memory::{Executor, Phase, Plan, Profile, host};
use anybatch_metrics::Detection;
use anybatch_recipe::{ModelCode, Rates, Recipe};
use anybatch_run::{
    Backend, Collectives, DeviceInfo, DeviceMemory, Export, Exported, Gradient, Images, Link, Loaded, LossTerm, Model,
    OnnxBatch, PredictedMask, Prediction, Runtime, TorchBuild, Worker,
};
use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::errors::in_python;
use crate::executor::{PyExecutor, profile_from};
use crate::images::PyImages;
use crate::pager::PagerSettings;

#[pyclass(name = "Rates", module = "anybatch._engine", frozen, get_all)]
pub(crate) struct PyRates {
    lr: f64,
    bias_lr: f64,
    momentum: f64,
    ema_decay: f64,
}

pub(crate) fn describe(device: &Bound<'_, PyAny>) -> PyResult<DeviceInfo> {
    let unified: bool = device.getattr("unified")?.extract()?;
    let capacity = if unified { None } else { Some(device.call_method0("capacity")?.extract()?) };
    let (name, software) = (device.call_method0("name")?.extract()?, device.call_method0("software")?.extract()?);
    let integrated = !unified && device.call_method0("is_integrated")?.extract()?;
    Ok(DeviceInfo { name, kind: device.call_method0("kind")?.extract()?, integrated, software, capacity })
}

#[derive(Default)]
pub(crate) struct PyRuntime {
    device: OnceLock<Py<PyAny>>,
    /// A command defers interrupts once at most.
    deferral: OnceLock<Py<PyAny>>,
}

impl ModelCode for PyRuntime {
    fn describe_model(&self, name: &str) -> Result<String> {
        in_python(|py| py.import("anybatch.models.custom")?.call_method1("describe", (name,))?.extract())
    }

    fn describe_source(&self, entry: &str, name: &str, config: Option<&str>) -> Result<String> {
        in_python(|py| py.import("anybatch.models")?.call_method1("describe_source", (entry, name, config))?.extract())
    }
}

impl Runtime for PyRuntime {
    fn check_interrupt(&self) -> Result<()> {
        #[expect(clippy::redundant_closure_for_method_calls, reason = "the method is not general over lifetimes")]
        in_python(|py| py.check_signals())
    }

    fn defer_interrupts(&self, speaks: bool) -> Result<()> {
        let deferral =
            in_python(|py| Ok(py.import("anybatch._interrupts")?.call_method1("Deferral", (speaks,))?.unbind()))?;
        self.deferral.get_or_init(|| deferral);
        Ok(())
    }

    fn has_deferred_interrupt(&self) -> Result<bool> {
        self.deferral
            .get()
            .map_or(Ok(false), |deferral| in_python(|py| deferral.bind(py).getattr("heard")?.is_truthy()))
    }

    fn stop_deferring_interrupts(&self) {
        self.deferral.get().map(|deferral| in_python(|py| deferral.call_method0(py, "end")));
    }

    fn open_device(&self, name: &str) -> Result<DeviceInfo> {
        in_python(|py| {
            let device = py.import("anybatch.step.devices")?.call_method1("choose", (name,))?;
            self.device.get_or_init(|| device.clone().unbind());
            describe(&device)
        })
    }

    fn load(&self, recipe: &Recipe, budget: u64, backing: Backing, worker: &Worker) -> Result<Box<dyn Backend>> {
        let device = self.device.get().expect("a device is opened before a model is loaded");
        let (recipe, store) = (recipe.to_json().to_string(), worker.store()?);
        in_python(|py| {
            if backing.host.is_some() {
                device.call_method1(py, "cap", (budget,))?;
            }
            let arguments = (device, store, (worker.rank, worker.ranks));
            let join = || py.import("anybatch.step.distributed.communicator")?.call_method1("Communicator", arguments);
            let communicator = (worker.ranks > 1).then(join).transpose()?;
            let trainer =
                py.import("anybatch.training.trainer")?.call_method1("Trainer", (recipe, device, communicator))?;
            let executor = PyExecutor::new(&trainer.getattr("executor")?, backing)?;
            Ok(Box::new(PyBackend { trainer: trainer.unbind(), executor }) as _)
        })
    }

    fn export(&self, recipe: &Recipe, export: &Export) -> Result<Exported> {
        let Export { format, path, size, trained_size, opset, batch, description } = export;
        let batch = batch.map(|batch| if let OnnxBatch::Fixed(images) = batch { images } else { 0 });
        let recipe = recipe.to_json().to_string();
        in_python(|py| {
            let recipe = py.import("json")?.call_method1("loads", (recipe,))?;
            let [size, trained_size] = [size, trained_size].map(|size| size.map(|size| (size.width, size.height)));
            let arguments = (recipe, format, path.as_os_str(), size, trained_size, opset, batch, description);
            let (model, config, warning, texts): (Bound<'_, PyBytes>, _, _, _) =
                py.import("anybatch.training.export")?.call_method1("serialise", arguments)?.extract()?;
            Ok(Exported { model: model.as_bytes().to_vec(), config, warning, texts })
        })
    }

    fn torch_build(&self) -> Option<TorchBuild> {
        let build = in_python(|py| py.import("anybatch._environment")?.call_method0("torch_build")?.extract());
        build.ok().map(|(version, cuda, is_rocm)| TorchBuild { version, cuda, is_rocm })
    }

    fn python(&self) -> Result<PathBuf> {
        in_python(|py| py.import("sys")?.getattr("executable")?.extract())
    }

    fn explain(&self, error: &Error) -> String {
        let Error::Foreign(cause) = error else { return error.to_string() };
        let traceback = |cause: &PyErr| Python::attach(|py| cause.traceback(py)?.format().ok());
        cause.downcast_ref().and_then(traceback).unwrap_or_default() + &error.to_string()
    }
}

struct PyBackend {
    trainer: Py<PyAny>,
    executor: PyExecutor,
}

impl Executor for PyBackend {
    fn usage(&mut self) -> Result<u64> {
        self.executor.usage()
    }

    fn free_caches(&mut self) -> Result<()> {
        self.executor.free_caches()
    }

    fn adopt(&mut self, plan: &Plan) -> Result<()> {
        in_python(|py| self.trainer.call_method1(py, "adopt", (self.executor.wrap(plan),)).map(drop))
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

/// The indices of the candidates, which come best first, that NMS keeps.
#[pyfunction(name = "nms")]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub(crate) fn py_nms(candidates: Candidates<'_>, iou: f32, most: usize) -> Vec<usize> {
    anybatch_run::nms(&detections(&candidates), iou, most)
}

/// `anybatch.training.task.Prediction`.
#[derive(FromPyObject)]
struct PyPrediction<'py> {
    detections: Option<Candidates<'py>>,
    deployed: Option<Candidates<'py>>,
    masks: Vec<([f32; 4], PyReadonlyArray2<'py, f32>)>,
    image: Option<PyReadonlyArray3<'py, u8>>,
    crops_masks: bool,
    loss: Vec<(String, f64, f64, f64)>,
}

impl From<PyPrediction<'_>> for Prediction {
    fn from(own: PyPrediction<'_>) -> Self {
        let deployed = own.deployed.as_ref().map(detections);
        let detections = own.detections.as_ref().map(detections).unwrap_or_default();
        let masks = own.masks.iter().zip(&detections).map(|((xyxy, grid), found)| {
            let (grid, (height, width)) = (grid.as_array(), grid.as_array().dim());
            PredictedMask {
                xyxy: *xyxy,
                grid: Size::new(width as u32, height as u32),
                probabilities: grid.iter().copied().collect(),
                within: own.crops_masks.then_some(found.xyxy),
            }
        });
        Self {
            masks: masks.collect(),
            detections,
            deployed,
            loss: own
                .loss
                .into_iter()
                .map(|(name, total, count, min_count)| LossTerm { name, total, count, min_count })
                .collect(),
            image: own.image.map(|image| image.as_array().iter().copied().collect()).unwrap_or_default(),
        }
    }
}

pub(crate) fn predictions_of(predict: &Bound<'_, PyAny>, images: Arc<Images>) -> PyResult<Vec<Prediction>> {
    let found: Vec<PyPrediction<'_>> = predict.call1((PyImages(images),))?.extract()?;
    Ok(found.into_iter().map(Prediction::from).collect())
}

impl DeviceMemory for PyBackend {
    fn peak(&mut self) -> Result<u64> {
        match self.executor.backing.host {
            Some(_) => in_python(|py| self.executor.device.call_method0(py, "peak")?.extract(py)),
            None => Ok(host::peak_resident()),
        }
    }

    fn bus_seconds_per_byte(&mut self) -> Result<f64> {
        self.executor.bus_seconds_per_byte()
    }

    fn profile(&mut self, images: Arc<Images>, phase: Phase, limits: Limits) -> Result<Profile> {
        let arguments = (PyImages(images), phase == Phase::Train, PagerSettings::brief(limits, &self.executor.backing));
        in_python(|py| profile_from(&self.trainer.bind(py).call_method1("profile", arguments)?))
    }

    fn time(&mut self, images: Arc<Images>, plan: &Plan) -> Result<f64> {
        in_python(|py| self.trainer.call_method1(py, "time", (PyImages(images), self.executor.wrap(plan)))?.extract(py))
    }
}

impl Model for PyBackend {
    fn loaded(&self) -> Result<Loaded> {
        in_python(|py| {
            let (fresh, notes) = self.trainer.getattr(py, "loaded")?.extract(py)?;
            Ok(Loaded { fresh, notes, fingerprint: self.trainer.getattr(py, "fingerprint")?.extract(py)? })
        })
    }

    fn transform(&mut self, images: Arc<Images>) -> Result<Images> {
        let changed = in_python(|py| {
            Ok(Arc::clone(
                &self.trainer.bind(py).call_method1("transform", (PyImages(images),))?.cast::<PyImages>()?.get().0,
            ))
        })?;
        Ok(changed.annotated(changed.annotations.clone()))
    }

    fn differentiate(&mut self, images: Arc<Images>, loss_scale: f64) -> Result<Gradient> {
        in_python(|py| {
            let (terms, finite, warnings): (Bound<'_, PyDict>, bool, _) =
                self.trainer.bind(py).call_method1("differentiate", (PyImages(images), loss_scale))?.extract()?;
            Ok(Gradient { terms: terms.items().extract()?, finite, warnings })
        })
    }

    fn update(&mut self, Rates { lr, bias_lr, momentum, ema_decay }: Rates) -> Result<()> {
        in_python(|py| {
            self.trainer.call_method1(py, "update", (PyRates { lr, bias_lr, momentum, ema_decay },)).map(drop)
        })
    }

    fn predict(&mut self, images: Arc<Images>) -> Result<Vec<Prediction>> {
        in_python(|py| predictions_of(&self.trainer.getattr(py, "predict")?.into_bound(py), images))
    }

    fn save(&mut self, path: &Path) -> Result<()> {
        in_python(|py| self.trainer.call_method1(py, "save", (path.as_os_str(),)).map(drop))
    }

    fn save_state(&mut self, folder: &Path) -> Result<()> {
        in_python(|py| self.trainer.call_method1(py, "save_state", (folder.as_os_str(),)).map(drop))
    }

    fn load_state(&mut self, folder: &Path) -> Result<()> {
        in_python(|py| self.trainer.call_method1(py, "load_state", (folder.as_os_str(),)).map(drop))
    }
}

impl Collectives for PyBackend {
    fn all_gather(&mut self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        in_python(|py| self.trainer.call_method1(py, "all_gather", (PyBytes::new(py, &message),))?.extract(py))
    }

    fn broadcast_state(&mut self) -> Result<()> {
        in_python(|py| self.trainer.call_method0(py, "broadcast_state").map(drop))
    }

    fn measure_link(&mut self) -> Result<Link> {
        let (syncing, gradient) = in_python(|py| self.trainer.call_method0(py, "link_seconds")?.extract(py))?;
        Ok(Link { syncing, gradient })
    }

    fn divide(&mut self, shares: &[usize]) -> Result<()> {
        in_python(|py| self.trainer.call_method1(py, "divide", (shares,)).map(drop))
    }
}
