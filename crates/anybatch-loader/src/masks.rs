//! Masks on the canvas. Augmentation only composes a transform; no pixel of a mask is made until one is asked for.

use anybatch_dataset::Size;
use anybatch_dataset::mask::{Runs, Shape, Span, rasterise};

use crate::geometry::{NO_BOUNDS, Rect, Transform, Xyxy, including};
use crate::polygon::{Point, clip, clip_edge, corners, edges, encloses, is_inside};

/// A mask that comes no further into view than this many pixels only touches the border.
const GRAZE: f64 = 1e-6;
/// Bounds are rounded to this many steps per pixel, which is coarse enough to take [`GRAZE`] out again.
const BOUNDS_STEPS: f64 = 4096.0;

/// An object's mask, as its dataset has it, and the way from there to the canvas.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    pub(crate) shape: Shape,
    pub(crate) source: Size,
    /// The part of the source image that shows, in its pixels.
    pub(crate) window: Xyxy,
    pub(crate) to_canvas: Transform,
    pub(crate) canvas: Size,
}

impl Mask {
    /// A mask in a canvas of its own size, untransformed.
    pub fn new(shape: Shape, canvas: Size) -> Self {
        Self { shape, source: canvas, window: Rect::of(canvas).xyxy(), to_canvas: Transform::IDENTITY, canvas }
    }

    /// Sets the mask's pixels to 1 in `rows`, an image of `size` whose top left is the canvas's.
    pub fn paint(&self, rows: &mut [u8], size: Size) {
        self.render(Transform::IDENTITY, size, rows);
    }

    /// Sets the mask's cells to 1 in `rows`, a grid of `size` that is stretched over `xyxy` of the canvas.
    pub fn cut(&self, [left, top, right, bottom]: Xyxy, size: Size, rows: &mut [u8]) {
        // Detectron2's floor on a region's sides.
        let scale = |cells: u32, side: f64| f64::from(cells) / side.max(0.1);
        let stretch = Transform::scaling(scale(size.width, right - left), scale(size.height, bottom - top));
        if [left, top, right, bottom].iter().all(|side| side.is_finite()) {
            self.render(Transform::translation(-left, -top).then(stretch), size, rows);
        }
    }

    /// Bilinear samples of the pixels that [`Self::paint`] sets, row by row. A pixel's centre is at its index.
    pub fn sample(&self, columns: &[f64], rows: &[f64], values: &mut [f64]) {
        let drawn = self.rasterised(self.to_canvas, self.canvas);
        let (is_on_canvas, to_source) = (drawn.is_some(), self.to_canvas.inverse());
        let Some(runs) = Columns::of(drawn.unwrap_or_else(|| self.shape.runs(self.source))) else { return };
        let pixel = |x: f64, y: f64| {
            let (centre, source) = ([x + 0.5, y + 0.5], to_source.point(x + 0.5, y + 0.5));
            f64::from(self.shows(source, centre) && runs.covers(if is_on_canvas { centre } else { source }))
        };
        let between = |at: f64, value: &dyn Fn(f64) -> f64| {
            let (start, share) = (at.floor(), at - at.floor());
            value(start) * (1.0 - share) + value(start + 1.0) * share
        };
        let points = rows.iter().flat_map(|&y| columns.iter().map(move |&x| (x, y)));
        for (value, (x, y)) in values.iter_mut().zip(points) {
            *value = between(y, &|row| between(x, &|column| pixel(column, row)));
        }
    }

    /// Draws masks on one grid that is stretched over `extent` of the canvas, so that smaller masks cover larger ones.
    /// Returns the grid, and the masks' indices from the largest. A cell is 0, or its mask's place in that order from 1.
    pub fn overlay(masks: &[Option<Self>], extent: Size, grid: Size) -> (Vec<i32>, Vec<usize>) {
        let mut drawn = vec![0; grid.pixels() as usize];
        let cells_of = |mask: &Option<Self>| -> Vec<usize> {
            drawn.fill(0);
            if let Some(mask) = mask {
                mask.cut(Rect::of(extent).xyxy(), grid, &mut drawn);
            }
            (0..drawn.len()).filter(|&cell| drawn[cell] != 0).collect()
        };
        let mut each: Vec<_> = masks.iter().map(cells_of).enumerate().collect();
        each.sort_by_key(|(_, cells)| std::cmp::Reverse(cells.len()));
        let mut places = vec![0; grid.pixels() as usize];
        for (place, (_, cells)) in (1..).zip(&each) {
            for &cell in cells {
                places[cell] = place;
            }
        }
        (places, each.into_iter().map(|(index, _)| index).collect())
    }

    /// The polygons in canvas pixels, cut where the image is. `None` for a mask that was given as pixels.
    pub fn polygons(&self) -> Option<Vec<Vec<[f64; 2]>>> {
        let visible = |ring: &[[f32; 2]]| {
            let ring = clip(ring.iter().map(|point| point.map(f64::from)).collect(), self.window);
            clip(ring.into_iter().map(|[x, y]| self.to_canvas.point(x, y)).collect(), Rect::of(self.canvas).xyxy())
        };
        Some(self.shape.rings()?.map(visible).filter(|ring| ring.len() >= 3).collect())
    }

    /// The box around what shows of it, in canvas pixels; `None` if nothing does.
    pub(crate) fn bounds(&self) -> Option<Xyxy> {
        let inset = |[left, top, right, bottom]: Xyxy| [left + GRAZE, top + GRAZE, right - GRAZE, bottom - GRAZE];
        let (window, canvas) = (inset(self.window), inset(Rect::of(self.canvas).xyxy()));
        let bounds = match self.shape.rings() {
            Some(rings) => bounds_of_rings(rings, window, self.to_canvas, canvas),
            None => bounds_of_runs(&self.shape.runs(self.source), window, self.to_canvas, canvas),
        };
        let bounds = bounds.map(|side| (side * BOUNDS_STEPS).round() / BOUNDS_STEPS);
        (bounds[0] < bounds[2] && bounds[1] < bounds[3]).then_some(bounds)
    }

    /// Whether a point, in the source and on the canvas, is in the window and on the canvas.
    fn shows(&self, source: Point, on_canvas: Point) -> bool {
        is_inside(source, self.window) && is_inside(on_canvas, Rect::of(self.canvas).xyxy())
    }

    /// A polygon on a grid. Moving by whole pixels would change how ties round, so then it is rasterised where it was drawn.
    fn rasterised(&self, to_grid: Transform, size: Size) -> Option<Runs> {
        let rings = self.shape.rings().filter(|_| !to_grid.keeps_pixels())?;
        Some(rasterise(rings, |[x, y]| to_grid.point(x.into(), y.into()), size))
    }

    /// A cell is set if its centre is in the mask, and shows.
    fn render(&self, canvas_to_grid: Transform, size: Size, rows: &mut [u8]) {
        let to_grid = self.to_canvas.then(canvas_to_grid);
        let (to_source, to_canvas) = (to_grid.inverse(), canvas_to_grid.inverse());
        let mut set_if = |x: u32, y: u32, is_in_mask: &dyn Fn([f64; 2]) -> bool| {
            let (centre_x, centre_y) = (f64::from(x) + 0.5, f64::from(y) + 0.5);
            let source = to_source.point(centre_x, centre_y);
            if self.shows(source, to_canvas.point(centre_x, centre_y)) && is_in_mask(source) {
                rows[y as usize * size.width as usize + x as usize] = 1;
            }
        };
        if let Some(runs) = self.rasterised(to_grid, size) {
            for span in runs.spans() {
                (span.top..span.bottom).for_each(|y| set_if(span.x, y, &|_| true));
            }
            return;
        }
        let Some(columns) = Columns::of(self.shape.runs(self.source)) else { return };
        let reach = Rect::around(to_grid.bounds(columns.bounds.map(f64::from)), 0.0).intersection(Rect::of(size));
        let Some(reach) = reach else { return };
        for y in reach.top..reach.bottom {
            (reach.left..reach.right).for_each(|x| set_if(x as u32, y as u32, &|point| columns.covers(point)));
        }
    }
}

/// The box on the canvas around those parts of `rings` that are in `window` of the source, and land in `canvas`.
fn bounds_of_rings<'a>(
    rings: impl Iterator<Item = &'a [[f32; 2]]>,
    window: Xyxy,
    to_canvas: Transform,
    canvas: Xyxy,
) -> Xyxy {
    let moved = |[x, y]: Point| to_canvas.point(x, y);
    let view = clip(corners(window).map(moved).into(), canvas);
    let to_source = to_canvas.inverse();
    let mut bounds = NO_BOUNDS;
    // What shows of a ring ends in its edges, or in those corners of the view that it covers.
    for ring in rings {
        let shown = edges(ring).filter_map(|edge| clip_edge(clip_edge(edge, window)?.map(moved), canvas));
        let covered = view.iter().filter(|[x, y]| encloses(ring, to_source.point(*x, *y)));
        bounds = shown.flatten().chain(covered.copied()).fold(bounds, including);
    }
    bounds
}

/// As [`bounds_of_rings`], with each span as a rectangle.
fn bounds_of_runs(runs: &Runs, [left, top, right, bottom]: Xyxy, to_canvas: Transform, canvas: Xyxy) -> Xyxy {
    let mut bounds = NO_BOUNDS;
    for span in runs.spans() {
        let (x0, x1) = (f64::from(span.x).max(left), f64::from(span.x + 1).min(right));
        let (y0, y1) = (f64::from(span.top).max(top), f64::from(span.bottom).min(bottom));
        if x0 >= x1 || y0 >= y1 {
            continue;
        }
        let moved = corners([x0, y0, x1, y1]).map(|[x, y]| to_canvas.point(x, y));
        // Clipping allocates, and most spans need none.
        bounds = if moved.iter().all(|&corner| is_inside(corner, canvas)) {
            moved.into_iter().fold(bounds, including)
        } else {
            clip(moved.into(), canvas).into_iter().fold(bounds, including)
        };
    }
    bounds
}

/// Runs that can be looked up by point.
struct Columns {
    runs: Runs,
    bounds: [u32; 4],
    /// The index of each column's first span, and then the number of spans.
    starts: Vec<usize>,
}

impl Columns {
    fn of(runs: Runs) -> Option<Self> {
        let bounds @ [left, _, right, _] = runs.bounds()?;
        let mut starts = Vec::with_capacity((right - left) as usize + 1);
        for (index, span) in runs.spans().iter().enumerate() {
            starts.resize((span.x - left) as usize + 1, index);
        }
        starts.push(runs.spans().len());
        Some(Self { runs, bounds, starts })
    }

    fn column(&self, x: i64) -> &[Span] {
        let ends = usize::try_from(x - i64::from(self.bounds[0])).ok().and_then(|at| self.starts.get(at..at + 2));
        ends.map_or(&[], |ends| &self.runs.spans()[ends[0]..ends[1]])
    }

    /// Whether interpolating the four pixels around a point gives a half or more.
    fn covers(&self, point: [f64; 2]) -> bool {
        let [x, y] = point.map(|coordinate| coordinate - 0.5);
        let (left, across) = (x.floor() as i64, x - x.floor());
        // Interpolating down a column is measuring how much of a pixel's height, from `y` on, its spans cover.
        let value = |x| -> f64 {
            let covered = |span: &Span| (f64::from(span.bottom).min(y + 1.0) - f64::from(span.top).max(y)).max(0.0);
            self.column(x).iter().map(covered).sum()
        };
        value(left) * (1.0 - across) + value(left + 1) * across >= 0.5
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An L whose arms hug the right and bottom of the canvas from outside, with one tooth reaching in.
    #[test]
    fn a_box_has_only_what_shows_of_a_concave_mask() {
        let ring = [12, 2, 6, 2, 6, 4, 10, 4, 10, 12, 1, 12, 1, 14, 12, 14].map(f64::from);
        let (polygon, source) = (Shape::of_polygons(&[ring]).unwrap(), Size::new(20, 20));
        for shape in [Shape::of_runs(&polygon.runs(source)), polygon] {
            let mask = Mask { canvas: Size::new(10, 10), ..Mask::new(shape, source) };
            assert_eq!(mask.bounds(), Some([6.0, 2.0, 10.0, 4.0]));
            let covered = Mask { canvas: Size::new(1, 1), to_canvas: Transform::translation(-7.0, -2.5), ..mask };
            assert_eq!(covered.bounds(), Some([0.0, 0.0, 1.0, 1.0]));
        }
    }
}
