//! One image's masks, which become arrays only on request.

use anybatch_dataset::mask::{Runs, Shape};
use anybatch_loader::{Mask, Size};
use numpy::ndarray::Array2;
use numpy::{
    AllowTypeChange, Element, IntoPyArray, PyArray1, PyArray2, PyArray3, PyArrayLike1, PyArrayLike2, PyArrayMethods,
    PyReadonlyArray2,
};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

#[pyclass(name = "Masks", module = "anybatch._engine", frozen)]
pub(crate) struct PyMasks {
    pub(crate) masks: Vec<Option<Mask>>,
    /// The tensor's width and height.
    size: Size,
}

impl PyMasks {
    pub(crate) fn of(masks: Vec<Option<Mask>>, size: Size) -> Self {
        Self { masks, size }
    }

    fn mask(&self, index: i64) -> PyResult<Option<&Mask>> {
        let found = usize::try_from(index).ok().and_then(|index| self.masks.get(index));
        let missing = || PyIndexError::new_err(format!("there is no object {index} among {}", self.masks.len()));
        found.map(Option::as_ref).ok_or_else(missing)
    }

    /// Objects × height × width, with `draw` given each object that has a mask, and its place among `indices`.
    fn stacked<'py, T: Element + Send>(
        &self,
        py: Python<'py>,
        indices: &[i64],
        size: Size,
        draw: impl Fn(&Mask, usize, &mut [T]) + Sync,
    ) -> PyResult<Bound<'py, PyArray3<T>>> {
        let masks = indices.iter().map(|&index| self.mask(index)).collect::<PyResult<Vec<_>>>()?;
        // NumPy raises `MemoryError` where Rust would abort.
        let shape = (masks.len(), size.height, size.width);
        let array: Bound<'py, PyArray3<T>> =
            py.import("numpy")?.call_method1("zeros", (shape, T::get_dtype(py)))?.cast_into()?;
        let mut writable = array.readwrite();
        let images = writable.as_slice_mut()?.chunks_mut((size.pixels() as usize).max(1));
        py.detach(|| {
            for (place, (mask, rows)) in masks.into_iter().zip(images).enumerate() {
                if let Some(mask) = mask {
                    draw(mask, place, rows);
                }
            }
        });
        Ok(array)
    }
}

#[pymethods]
impl PyMasks {
    /// Untransformed polygons, each object's as rings of `x y x y ...`.
    #[new]
    fn new(objects: Vec<Vec<Vec<f64>>>, width: u32, height: u32) -> Self {
        let size = Size::new(width, height);
        let mask = |rings: Vec<Vec<f64>>| Some(Mask::new(Shape::of_polygons(&rings)?, size));
        Self { masks: objects.into_iter().map(mask).collect(), size }
    }

    /// Each is H×W and contiguous. A pixel that is not 0 is inside.
    #[staticmethod]
    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn of_pixels(objects: Vec<PyReadonlyArray2<'_, u8>>, width: u32, height: u32) -> PyResult<Self> {
        let size = Size::new(width, height);
        let mask = |rows: &PyReadonlyArray2<'_, u8>| {
            let runs = Runs::of_rows(rows.as_slice()?, width);
            Ok((runs.area() > 0).then(|| Mask::new(Shape::of_runs(&runs), size)))
        };
        Ok(Self { masks: objects.iter().map(mask).collect::<PyResult<_>>()?, size })
    }

    fn __len__(&self) -> usize {
        self.masks.len()
    }

    #[getter]
    fn present<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<bool>> {
        PyArray1::from_iter(py, self.masks.iter().map(Option::is_some))
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn dense<'py>(
        &self,
        py: Python<'py>,
        indices: PyArrayLike1<'py, i64, AllowTypeChange>,
    ) -> PyResult<Bound<'py, PyArray3<u8>>> {
        self.stacked(py, &indices.as_array().to_vec(), self.size, |mask, _, rows| mask.paint(rows, self.size))
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn cut<'py>(
        &self,
        py: Python<'py>,
        indices: PyArrayLike1<'py, i64, AllowTypeChange>,
        boxes: PyArrayLike2<'py, f64, AllowTypeChange>,
        side: u32,
    ) -> PyResult<Bound<'py, PyArray3<u8>>> {
        let (indices, boxes, size) = (indices.as_array().to_vec(), boxes.as_array(), Size::new(side, side));
        if boxes.dim() != (indices.len(), 4) {
            return Err(PyValueError::new_err(format!(
                "boxes is {:?}, and must be ({}, 4)",
                boxes.dim(),
                indices.len()
            )));
        }
        self.stacked(py, &indices, size, |mask, place, rows| {
            mask.cut([0, 1, 2, 3].map(|side| boxes[[place, side]]), size, rows);
        })
    }

    #[expect(clippy::needless_pass_by_value, reason = "PyO3 extracts arguments by value")]
    fn sample<'py>(
        &self,
        py: Python<'py>,
        indices: PyArrayLike1<'py, i64, AllowTypeChange>,
        columns: PyArrayLike2<'py, f64, AllowTypeChange>,
        rows: PyArrayLike2<'py, f64, AllowTypeChange>,
    ) -> PyResult<Bound<'py, PyArray3<f64>>> {
        let (indices, columns, rows) = (indices.as_array().to_vec(), columns.as_array(), rows.as_array());
        if [columns.nrows(), rows.nrows()] != [indices.len(); 2] {
            return Err(PyValueError::new_err(format!("columns and rows must each have {} rows", indices.len())));
        }
        self.stacked(py, &indices, Size::new(columns.ncols() as u32, rows.ncols() as u32), |mask, place, values| {
            mask.sample(&columns.row(place).to_vec(), &rows.row(place).to_vec(), values);
        })
    }

    /// All masks in one grid that is stretched over `extent`, and the objects' indices from the largest to the smallest.
    fn overlaid<'py>(
        &self,
        py: Python<'py>,
        extent: (u32, u32),
        grid: (u32, u32),
    ) -> PyResult<(Bound<'py, PyArray2<i32>>, Vec<usize>)> {
        let (extent, grid) = (Size::new(extent.0, extent.1), Size::new(grid.0, grid.1));
        let (cells, order) = py.detach(|| Mask::overlay(&self.masks, extent, grid));
        Ok((cells.into_pyarray(py).reshape([grid.height as usize, grid.width as usize])?, order))
    }

    fn polygons<'py>(&self, py: Python<'py>, index: i64) -> PyResult<Option<Vec<Bound<'py, PyArray2<f64>>>>> {
        let rings = self.mask(index)?.and_then(Mask::polygons);
        Ok(rings.map(|rings| rings.into_iter().map(|ring| Array2::from(ring).into_pyarray(py)).collect()))
    }
}
