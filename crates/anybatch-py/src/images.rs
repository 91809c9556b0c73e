//! A batch as NumPy arrays.

use std::sync::Arc;

use anybatch_run::Images;
use numpy::ndarray::ArrayView4;
use numpy::{PyArray1, PyArray2, PyArray4, PyArrayMethods};
use pyo3::prelude::*;

use crate::masks::PyMasks;

#[pyclass(name = "Images", module = "anybatch._engine", frozen)]
pub(crate) struct PyImages(pub(crate) Arc<Images>);

#[pymethods]
impl PyImages {
    /// N×H×W×3: the loader's own buffer, which goes back to it when the last view is dropped.
    #[getter]
    #[expect(unsafe_code)]
    fn pixels<'py>(this: &Bound<'py, Self>) -> Bound<'py, PyArray4<u8>> {
        let Images { pixels, canvas, counts, layers, .. } = &*this.get().0;
        let shape = (counts.len(), layers * canvas.height as usize, canvas.width as usize, 3);
        let view = ArrayView4::from_shape(shape, &pixels[..]).expect("a batch has an image for each count");
        // SAFETY: the array keeps `this` alive, which is frozen and owns the pixels.
        unsafe { PyArray4::borrow_from_array(&view, this.clone().into_any()) }
    }

    #[getter]
    fn boxes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        PyArray1::from_slice(py, self.0.boxes.as_flattened()).reshape([self.0.boxes.len(), 4])
    }

    #[getter]
    fn labels<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_iter(py, self.0.labels.iter().map(|&label| i64::from(label)))
    }

    fn masks(&self, start: usize, stop: usize) -> Vec<PyMasks> {
        let Images { masks, counts, canvas, .. } = &*self.0;
        let first: u32 = counts[..start].iter().sum();
        PyMasks::by_image(&masks[first as usize..], &counts[start..stop], *canvas)
    }

    /// Small images of noise for the same model, one for each seed.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts lists as vectors")]
    fn samples(&self, seeds: Vec<u64>) -> Self {
        Self(Arc::new(self.0.samples(&seeds)))
    }

    /// Each image's width and height.
    #[getter]
    fn sizes(&self) -> Vec<(u32, u32)> {
        self.0.sizes.iter().map(|size| (size.width, size.height)).collect()
    }

    #[getter]
    fn seeds(&self) -> Vec<u64> {
        self.0.seeds.clone()
    }

    #[getter]
    fn ragged(&self) -> bool {
        self.0.ragged
    }

    #[getter]
    fn best_class_only(&self) -> bool {
        self.0.best_class_only
    }

    /// Where these images begin in the batch of all workers.
    #[getter]
    fn first(&self) -> usize {
        self.0.first
    }

    /// The width and height of the tensor that holds these images of that batch together.
    fn extent(&self, start: usize, stop: usize) -> (u32, u32) {
        let size = self.0.extent(start..stop.min(self.0.all_sizes.len()));
        (size.width, size.height)
    }

    #[getter]
    fn counts(&self) -> Vec<u32> {
        self.0.counts.clone()
    }
}
