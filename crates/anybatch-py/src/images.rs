//! A batch as NumPy arrays.

use std::sync::Arc;

use anybatch_run::{Annotations, Images};
use numpy::ndarray::ArrayView4;
use numpy::{PyArray1, PyArray2, PyArray4, PyArrayMethods};
use pyo3::prelude::*;

use crate::masks::PyMasks;

/// Boxes, labels and masks.
type Change<'py> = (Vec<[f32; 4]>, Vec<u32>, Option<Bound<'py, PyMasks>>);

#[pyclass(name = "Images", module = "anybatch._engine", frozen)]
pub(crate) struct PyImages(pub(crate) Arc<Images>);

#[pymethods]
impl PyImages {
    /// N×H×W×3: the loader's own buffer, which goes back to it when the last view is dropped.
    #[getter]
    #[expect(unsafe_code)]
    fn pixels<'py>(this: &Bound<'py, Self>) -> Bound<'py, PyArray4<u8>> {
        let Images { pixels, canvas, sizes, layers, .. } = &*this.get().0;
        let shape = (sizes.len(), layers * canvas.height as usize, canvas.width as usize, 3);
        let view = ArrayView4::from_shape(shape, &pixels[..]).expect("a batch has an image for each size");
        // SAFETY: the array keeps `this` alive, which is frozen and owns the pixels.
        unsafe { PyArray4::borrow_from_array(&view, this.clone().into_any()) }
    }

    #[getter]
    fn boxes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let edges: Vec<_> = self.0.annotations.iter().flat_map(|own| own.boxes.as_flattened()).copied().collect();
        let count = edges.len() / 4;
        PyArray1::from_vec(py, edges).reshape([count, 4])
    }

    #[getter]
    fn labels<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_iter(py, self.0.annotations.iter().flat_map(|own| &own.labels).map(|&label| i64::from(label)))
    }

    fn masks(&self, start: usize, stop: usize) -> Vec<PyMasks> {
        self.0.annotations[start..stop].iter().map(|own| PyMasks::of(own.masks.clone(), self.0.canvas)).collect()
    }

    /// The same pixels, with each image's objects as a transform has left them. `None` changes nothing.
    fn annotated(&self, changes: Vec<Option<Change<'_>>>) -> Self {
        let annotate = |(change, before): (Option<Change<'_>>, &Annotations)| match change {
            Some((boxes, labels, Some(masks))) => Annotations { boxes, labels, masks: masks.get().masks.clone() },
            Some((boxes, labels, None)) => Annotations { masks: vec![None; boxes.len()], boxes, labels },
            None => before.clone(),
        };
        Self(Arc::new(self.0.annotated(changes.into_iter().zip(&self.0.annotations).map(annotate).collect())))
    }

    /// Small images of noise for a model of this stride, one for each seed.
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts lists as vectors")]
    fn samples(&self, seeds: Vec<u64>, stride: u32, classes: u32) -> Self {
        Self(Arc::new(self.0.samples(&seeds, stride, classes)))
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
        self.0.ragged_stride.is_some()
    }

    #[getter]
    fn best_class_only(&self) -> bool {
        self.0.best_class_only
    }

    #[getter]
    fn wants_loss(&self) -> bool {
        self.0.wants_loss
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
    fn counts(&self) -> Vec<usize> {
        self.0.objects()
    }

    /// As `counts`, for the batch of all workers. It may be empty if the model's spec does not ask for it.
    #[getter]
    fn all_counts(&self) -> Vec<usize> {
        self.0.all_objects.clone()
    }

    /// The batch's epoch, from 0, and the run's number of epochs.
    #[getter]
    fn epoch(&self) -> (u64, u64) {
        self.0.epoch
    }
}
