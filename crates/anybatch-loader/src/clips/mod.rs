//! Samples for video super-resolution: five small frames, and then the large one that goes with the middle of them.

mod filter;

use anybatch_dataset::{Clip, Sample, Size};

pub use self::filter::{enlarge, enlarged};
use crate::config::{Augment, Clips};
use crate::error::{LoadError, blame};
use crate::geometry::{Rect, rgb_bytes};
use crate::pool::Scratch;
use crate::random::{Key, Purpose};
use crate::render::Renderer;
use crate::report::{Stage, Stopwatch};

/// Mirroring across and down, and then swapping the axes.
#[derive(Clone, Copy)]
struct Flips {
    mirror: [bool; 2],
    transpose: bool,
}

impl Flips {
    /// Copies `part` of an image that is `width` wide.
    fn copy(self, rgb: &[u8], width: u32, part: Rect, output: &mut [u8]) {
        let (pixels, size) = (rgb.as_chunks::<3>().0, part.size());
        let row_length = if self.transpose { size.height } else { size.width };
        for (row, outputs) in (0..).zip(output.as_chunks_mut::<3>().0.chunks_mut(row_length as usize)) {
            for (column, pixel) in (0..).zip(outputs) {
                let (x, y): (i64, i64) = if self.transpose { (row, column) } else { (column, row) };
                let x = if self.mirror[0] { part.right - 1 - x } else { part.left + x };
                let y = if self.mirror[1] { part.bottom - 1 - y } else { part.top + y };
                *pixel = pixels[(y * i64::from(width) + x) as usize];
            }
        }
    }
}

/// The frame at `place` in the window around `centre`. Past either end, a clip runs backwards.
fn frame_at(centre: usize, place: usize, frames: usize) -> usize {
    let last = frames - 1;
    let from_start = (centre + place).abs_diff(Clip::WINDOW / 2);
    last - last.abs_diff(from_start)
}

impl Clips {
    /// A sample's middle small frame, and its large one.
    pub fn centre_frames(sample: &[u8], size: Size) -> (&[u8], &[u8]) {
        let layer = rgb_bytes(size);
        (&sample[Clip::WINDOW / 2 * layer..][..layer], &sample[Clip::WINDOW * layer..Self::LAYERS * layer])
    }

    /// That of the small frames.
    pub(crate) fn size_of(&self, sample: Sample<'_>) -> Size {
        self.crop.unwrap_or(Clip::low_size(sample.size))
    }

    /// The middle frame, the part of the small frames, and how it is turned.
    fn draw(&self, sample: Sample<'_>, clip: &Clip, augment: &Augment, key: Key) -> (usize, Rect, Flips) {
        let whole = Clip::low_size(sample.size);
        let mut flip_rng = key.rng(Purpose::Flip);
        let [across, down, transpose] =
            [augment.flip, augment.flip_vertical, augment.transpose].map(|p| flip_rng.chance(p));
        let flips = Flips { mirror: [across, down], transpose };
        let Some(crop) = self.crop else { return (clip.scored.start, Rect::of(whole), flips) };
        let size = if transpose { Size::new(crop.height, crop.width) } else { crop };
        let mut rng = key.rng(Purpose::Window);
        let centre = Clip::WINDOW / 2 + rng.index(clip.high.len() + 1 - Clip::WINDOW);
        let [left, top] =
            [whole.width - size.width, whole.height - size.height].map(|room| rng.index(room as usize + 1));
        (centre, Rect::at(left as i64, top as i64, size), flips)
    }

    pub(crate) fn render(
        &self,
        sample: Sample<'_>,
        augment: &Augment,
        key: Key,
        renderer: &mut Renderer,
        output: &mut [u8],
        watch: &mut Stopwatch<'_>,
    ) -> Result<(), LoadError> {
        let clip = sample.clip.expect("a loader of clips has a split of clips");
        let (centre, part, flips) = self.draw(sample, clip, augment, key);
        let layer = rgb_bytes(part.size());
        let (lows, high) = output[..Self::LAYERS * layer].split_at_mut(Clip::WINDOW * layer);
        let mut downscaled = Scratch::default();
        for (place, low) in lows.chunks_mut(layer).enumerate() {
            let frame = frame_at(centre, place, clip.high.len());
            let is_centre = place == Clip::WINDOW / 2;
            if is_centre || self.filter.is_some() {
                let file = sample.frame(&clip.high[frame], sample.size);
                blame(file, || {
                    let rgb = renderer.rgb(file, watch)?;
                    if is_centre {
                        let [left, top] = [part.left, part.top].map(|edge| edge * i64::from(Clip::SCALE));
                        flips.copy(rgb, sample.size.width, Rect::at(left, top, enlarged(part.size())), high);
                    }
                    if let Some(filter) = self.filter {
                        filter.downscale(rgb, sample.size, part, downscaled.take(layer));
                        flips.copy(downscaled.bytes(), part.size().width, Rect::of(part.size()), low);
                    }
                    Ok(())
                })?;
            }
            if self.filter.is_none() {
                let small = Clip::low_size(sample.size);
                let file = sample.frame(&clip.low[frame], small);
                blame(file, || renderer.rgb(file, watch).map(|rgb| flips.copy(rgb, small.width, part, low)))?;
            }
            watch.lap(Stage::Scale);
        }
        Ok(())
    }
}
