//! The engine's side of `anybatch.Loader`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anybatch_core::{Bytes, Error};
use anybatch_loader::{Frame, Loader, Report, Stage};
use anybatch_recipe::Choices;
use anybatch_run::{Event, Feed, FeedRequest, Images, Observer};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::backend::PyRuntime;
use crate::errors::to_python;
use crate::images::PyImages;

/// How long Ctrl-C may go unnoticed.
const PATIENCE: Duration = Duration::from_millis(50);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps the warnings, for Python to give.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<Vec<String>>);

impl Warnings {
    pub(crate) fn take(self) -> Vec<String> {
        std::mem::take(&mut locked(&self.0))
    }
}

impl Observer for Warnings {
    fn on(&self, event: Event<'_>) {
        if let Event::Warning(warning) = event {
            locked(&self.0).push(warning.to_owned());
        }
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    split: String,
    augment: String,
    /// Recipe keys, as `KEY=VALUE`.
    keys: Vec<String>,
    masks: bool,
    shuffle: bool,
    stride: u32,
    rank: usize,
    world_size: usize,
    workers: Option<usize>,
    between_epochs: bool,
    cache: Option<String>,
}

#[pyclass(name = "Feed", module = "anybatch._engine", frozen)]
pub(crate) struct PyFeed {
    feed: Feed,
    #[pyo3(get)]
    warnings: Vec<String>,
}

#[pymethods]
impl PyFeed {
    #[new]
    fn new(py: Python<'_>, data: PathBuf, settings: Settings) -> PyResult<Self> {
        let Settings { split, augment, keys, masks, shuffle, stride, rank, world_size, workers, between_epochs, cache } =
            settings;
        let open = || {
            let mut choices = Choices::for_loader();
            choices.set_augment(augment.parse().map_err(Error::Refused)?);
            keys.iter().try_for_each(|assignment| choices.assign(assignment))?;
            let cache_bytes = cache.map(|size| size.parse().map(|Bytes(bytes)| bytes)).transpose();
            let cache_bytes = cache_bytes.map_err(|why| Error::Refused(format!("cache: {why}")))?;
            let warnings = Warnings::default();
            let request = FeedRequest {
                data,
                split,
                choices,
                masks,
                shuffled: shuffle,
                stride,
                rank,
                ranks: world_size,
                workers,
                between_epochs,
                cache_bytes,
            };
            let feed = Feed::open(&request, &PyRuntime::default(), &warnings)?;
            Ok(Self { feed, warnings: warnings.take() })
        };
        py.detach(open).map_err(to_python)
    }

    #[getter]
    fn classes(&self) -> Vec<String> {
        self.feed.classes.clone()
    }

    #[getter]
    fn images(&self) -> usize {
        self.feed.split.len()
    }

    #[getter]
    fn steps_an_epoch(&self) -> u64 {
        self.feed.steps_an_epoch()
    }

    fn source(&self, sample: usize) -> String {
        self.feed.split.sample(sample).to_string()
    }

    fn stream(&self, first_step: u64) -> PyStream {
        PyStream { loader: Mutex::new(Some(self.feed.loader(first_step..u64::MAX))), process: std::process::id() }
    }
}

/// The source's size, the scale and the padding, each across and down.
type Placed = ((u32, u32), (f64, f64), (f64, f64));

fn placed(frame: &Frame) -> Placed {
    let (scale, offset) = frame.scale_and_offset();
    ((frame.source().width, frame.source().height), scale.into(), offset.into())
}

/// Batches without end. Its threads stop when it is dropped.
#[pyclass(name = "Stream", module = "anybatch._engine", frozen)]
pub(crate) struct PyStream {
    /// `None` only while dropping.
    loader: Mutex<Option<Loader>>,
    process: u32,
}

impl PyStream {
    fn with_loader<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut Loader) -> T + Send) -> T {
        py.detach(|| work(locked(&self.loader).as_mut().expect("the stream is alive")))
    }
}

#[pymethods]
impl PyStream {
    /// Whether its threads are in this process. A fork's child has none.
    #[getter]
    fn is_running(&self) -> bool {
        self.process == std::process::id()
    }

    /// The images, their indices in the split, and how each was placed.
    fn next(&self, py: Python<'_>) -> PyResult<(PyImages, Vec<usize>, Vec<Placed>)> {
        loop {
            if let Some(batch) = self.with_loader(py, |loader| loader.wait(PATIENCE).then(|| loader.next())) {
                let batch = batch.expect("the stream has no end");
                let mut batch = batch.map_err(|error| to_python(Error::Failed(error.to_string())))?;
                let samples = std::mem::take(&mut batch.samples);
                let placed = batch.frames.iter().map(placed).collect();
                return Ok((PyImages(Arc::new(Images::new(batch, None))), samples, placed));
            }
            py.check_signals()?;
        }
    }

    fn pause(&self, py: Python<'_>) {
        self.with_loader(py, Loader::pause);
    }

    fn report(&self, py: Python<'_>) -> PyReport {
        PyReport(self.with_loader(py, |loader| loader.report()))
    }
}

impl Drop for PyStream {
    fn drop(&mut self) {
        if !self.is_running() {
            // Joining threads that the fork left behind would never return.
            std::mem::forget(self.loader.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}

#[pyclass(name = "LoaderReport", module = "anybatch", frozen)]
pub(crate) struct PyReport(Report);

#[pymethods]
impl PyReport {
    #[new]
    fn new() -> Self {
        Self(Report::default())
    }

    #[getter]
    fn wait_share(&self) -> f64 {
        self.0.wait_share()
    }

    #[getter]
    fn threads(&self) -> usize {
        self.0.threads
    }

    #[getter]
    fn culprit(&self) -> Option<&str> {
        self.0.culprit().map(Stage::name)
    }

    #[getter]
    fn stage_seconds<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, pyo3::types::PyDict>> {
        Stage::ALL.map(Stage::name).into_iter().zip(self.0.stages.map(|time| time.as_secs_f64())).into_py_dict(py)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
