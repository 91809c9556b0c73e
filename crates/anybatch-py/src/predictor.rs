//! The engine's side of `anybatch.Predictor` and `Run.model`.

use std::path::PathBuf;

use anybatch_core::Error;
use anybatch_dataset::Size;
use anybatch_media::Picture;
use anybatch_metrics::Detection;
use anybatch_run::{Found, Predictor, PredictorInput, Thresholds, TileChoices, TrainedModel};
use numpy::ndarray::{Array2, Array3, s};
use numpy::{PyArray1, PyArray2, PyArray3, PyReadonlyArray3, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::backend::{PyRuntime, predictions_of};
use crate::errors::{in_python, to_python};
use crate::feed::Warnings;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    weights: String,
    imgsz: Option<String>,
    tile: Option<String>,
    tile_overlap: Option<f64>,
    tile_whole: bool,
    conf: Option<f64>,
    iou: Option<f64>,
    max_det: Option<usize>,
    trust_code: bool,
}

/// The array is H×W×3, and contiguous.
fn rgb_of<'a>(array: &'a PyReadonlyArray3<'_, u8>) -> PyResult<(&'a [u8], Size)> {
    Ok((array.as_slice()?, Size::new(array.shape()[1] as u32, array.shape()[0] as u32)))
}

#[derive(FromPyObject)]
enum Given<'py> {
    Rgb(PyReadonlyArray3<'py, u8>),
    File(PathBuf),
}

/// The JSON of a run's recipe, with its best weights.
#[pyfunction]
pub(crate) fn trained_recipe(run: PathBuf, trust_code: bool) -> PyResult<String> {
    let model = TrainedModel { run, trusts_code: trust_code, ..TrainedModel::default() };
    Ok(model.recipe(&PyRuntime::default(), &Warnings::default()).map_err(to_python)?.to_json().to_string())
}

#[pyfunction]
#[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
pub(crate) fn write_image(path: PathBuf, array: PyReadonlyArray3<'_, u8>) -> PyResult<()> {
    let (rgb, size) = rgb_of(&array)?;
    Picture::write(&path, rgb, size).map(drop).map_err(to_python)
}

#[pyclass(name = "Predictor", module = "anybatch._engine", frozen)]
pub(crate) struct PyPredictor {
    predictor: Predictor,
    #[pyo3(get)]
    warnings: Vec<String>,
}

#[pymethods]
impl PyPredictor {
    #[new]
    fn new(run: PathBuf, settings: Settings) -> PyResult<Self> {
        let (Settings { weights, imgsz, tile, tile_overlap, tile_whole, conf, iou, max_det, trust_code }, warnings) =
            (settings, Warnings::default());
        let open = || {
            let weights = weights.parse().map_err(Error::Refused)?;
            let imgsz = imgsz.map(|size| size.parse()).transpose().map_err(Error::Refused)?;
            let tiles = TileChoices { size: tile, overlap: tile_overlap, whole: tile_whole };
            let model = TrainedModel { run, weights, imgsz, tiles, trusts_code: trust_code, ..TrainedModel::default() };
            Predictor::open(&model, Thresholds { conf, iou, max_det }, &PyRuntime::default(), &warnings)
        };
        Ok(Self { predictor: open().map_err(to_python)?, warnings: warnings.take() })
    }

    /// As JSON.
    #[getter]
    fn recipe(&self) -> String {
        self.predictor.recipe.to_json().to_string()
    }

    /// `predict` takes `Images`, and returns a `Prediction` for each.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn find<'py>(
        &self,
        py: Python<'py>,
        images: Vec<Given<'_>>,
        batch: usize,
        predict: Py<PyAny>,
    ) -> PyResult<Vec<Arrays<'py>>> {
        let inputs = images.iter().map(|image| match image {
            Given::Rgb(array) => rgb_of(array).map(|(rgb, size)| PredictorInput::Rgb(rgb, size)),
            Given::File(path) => Ok(PredictorInput::File(path)),
        });
        let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
        let found = py.detach(|| {
            let found = self
                .predictor
                .find(&inputs, batch, &mut |images| in_python(|py| predictions_of(predict.bind(py), images)))?;
            Ok(found.into_iter().map(|found| (dense_masks(&found), found.detections)).collect::<Vec<_>>())
        });
        Ok(found.map_err(to_python)?.into_iter().map(|(masks, detections)| arrays(py, &detections, masks)).collect())
    }
}

/// Boxes, scores, classes and masks.
type Arrays<'py> =
    (Bound<'py, PyArray2<f32>>, Bound<'py, PyArray1<f32>>, Bound<'py, PyArray1<i64>>, Bound<'py, PyArray3<bool>>);

fn dense_masks(Found { size, masks, .. }: &Found) -> Array3<bool> {
    let mut pixels = Array3::from_elem([masks.len(), size.height as usize, size.width as usize], false);
    for (index, span) in
        masks.iter().enumerate().flat_map(|(index, mask)| mask.spans().iter().map(move |own| (index, own)))
    {
        pixels.slice_mut(s![index, span.top as usize..span.bottom as usize, span.x as usize]).fill(true);
    }
    pixels
}

fn arrays<'py>(py: Python<'py>, detections: &[Detection], masks: Array3<bool>) -> Arrays<'py> {
    let boxes = Array2::from_shape_fn([detections.len(), 4], |(row, edge)| detections[row].xyxy[edge]);
    (
        PyArray2::from_owned_array(py, boxes),
        PyArray1::from_iter(py, detections.iter().map(|found| found.score)),
        PyArray1::from_iter(py, detections.iter().map(|found| i64::from(found.class))),
        PyArray3::from_owned_array(py, masks),
    )
}
