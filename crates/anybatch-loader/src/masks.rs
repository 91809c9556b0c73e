//! Masks on the canvas. Augmentation only composes a transform; no pixel of a mask is made until one is asked for.

use anybatch_dataset::Size;
use anybatch_dataset::mask::{Runs, Shape, Span, rasterise};

use crate::geometry::{Affine, Rect, Xyxy};

/// An object's mask, as its dataset has it, and the way from there to the canvas.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    pub(crate) shape: Shape,
    pub(crate) source: Size,
    /// The part of the source image that shows, in its pixels.
    pub(crate) window: Xyxy,
    pub(crate) to_canvas: Affine,
    pub(crate) canvas: Size,
}

impl Mask {
    /// A mask in a canvas of its own size, untransformed.
    pub fn new(shape: Shape, canvas: Size) -> Self {
        Self { shape, source: canvas, window: Rect::of(canvas).xyxy(), to_canvas: Affine::IDENTITY, canvas }
    }

    /// Sets the mask's pixels to 1 in `rows`, an image of `size` whose top left is the canvas's.
    pub fn paint(&self, rows: &mut [u8], size: Size) {
        self.render(Affine::IDENTITY, size, rows);
    }

    /// Sets the mask's cells to 1 in `rows`, a grid of `size` that is stretched over `xyxy` of the canvas.
    pub fn cut(&self, [left, top, right, bottom]: Xyxy, size: Size, rows: &mut [u8]) {
        // Detectron2's floor on a region's sides.
        let scale = |cells: u32, side: f64| f64::from(cells) / side.max(0.1);
        let stretch = Affine::scaling(scale(size.width, right - left), scale(size.height, bottom - top));
        if [left, top, right, bottom].iter().all(|side| side.is_finite()) {
            self.render(Affine::translation(-left, -top).then(stretch), size, rows);
        }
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
        let mut bounds = [f64::MAX, f64::MAX, f64::MIN, f64::MIN];
        let mut grow =
            |[x, y]: [f64; 2]| bounds = [bounds[0].min(x), bounds[1].min(y), bounds[2].max(x), bounds[3].max(y)];
        if let Some(rings) = self.polygons() {
            // Clipping a concave ring leaves edges along the border that enclose nothing, but only between real points.
            rings.into_iter().flatten().for_each(grow);
        } else {
            let [left, top, right, bottom] = self.window;
            let canvas = Rect::of(self.canvas).xyxy();
            for span in self.shape.runs(self.source).spans() {
                let (x0, x1) = (f64::from(span.x).max(left), f64::from(span.x + 1).min(right));
                let (y0, y1) = (f64::from(span.top).max(top), f64::from(span.bottom).min(bottom));
                let corners = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)].map(|(x, y)| self.to_canvas.point(x, y));
                match corners {
                    _ if x0 >= x1 || y0 >= y1 => {}
                    _ if corners.iter().all(|&corner| is_inside(corner, canvas)) => {
                        corners.into_iter().for_each(&mut grow);
                    }
                    _ => clip(corners.into(), canvas).into_iter().for_each(&mut grow),
                }
            }
        }
        (bounds[0] < bounds[2] && bounds[1] < bounds[3]).then_some(bounds)
    }

    /// A cell is set if its centre is in the mask, in the window and on the canvas.
    fn render(&self, canvas_to_grid: Affine, size: Size, rows: &mut [u8]) {
        let to_grid = self.to_canvas.then(canvas_to_grid);
        let (to_source, to_canvas) = (to_grid.inverse(), canvas_to_grid.inverse());
        let mut set_if = |x: u32, y: u32, is_in_mask: &dyn Fn([f64; 2]) -> bool| {
            let (centre_x, centre_y) = (f64::from(x) + 0.5, f64::from(y) + 0.5);
            let (source, on_canvas) = (to_source.point(centre_x, centre_y), to_canvas.point(centre_x, centre_y));
            if is_inside(source, self.window)
                && is_inside(on_canvas, Rect::of(self.canvas).xyxy())
                && is_in_mask(source)
            {
                rows[y as usize * size.width as usize + x as usize] = 1;
            }
        };
        // Moving by whole pixels would change how ties round, so such a polygon is rasterised where it was drawn.
        if let Some(rings) = self.shape.rings().filter(|_| !to_grid.keeps_pixels()) {
            for span in rasterise(rings, |[x, y]| to_grid.point(x.into(), y.into()), size).spans() {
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

fn is_inside([x, y]: [f64; 2], [left, top, right, bottom]: Xyxy) -> bool {
    left <= x && x <= right && top <= y && y <= bottom
}

/// Sutherland and Hodgman's clipping of a ring to a rectangle.
fn clip(mut ring: Vec<[f64; 2]>, window: Xyxy) -> Vec<[f64; 2]> {
    for (side, limit) in window.into_iter().enumerate() {
        let (axis, sign) = (side % 2, if side < 2 { 1.0 } else { -1.0 });
        let depth = |point: &[f64; 2]| (point[axis] - limit) * sign;
        if ring.iter().all(|point| depth(point) >= 0.0) {
            continue;
        }
        let mut kept = Vec::with_capacity(ring.len() + 2);
        for (from, to) in ring.last().into_iter().chain(&ring).zip(&ring) {
            if (depth(from) < 0.0) != (depth(to) < 0.0) {
                let along = depth(from) / (depth(from) - depth(to));
                kept.push(
                    [0, 1].map(|each| if each == axis { limit } else { from[each] + along * (to[each] - from[each]) }),
                );
            }
            kept.extend((depth(to) >= 0.0).then_some(*to));
        }
        ring = kept;
    }
    ring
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
        let level = |x| -> f64 {
            let covered = |span: &Span| (f64::from(span.bottom).min(y + 1.0) - f64::from(span.top).max(y)).max(0.0);
            self.column(x).iter().map(covered).sum()
        };
        level(left) * (1.0 - across) + level(left + 1) * across >= 0.5
    }
}
