//! Super-resolution of clips of any length: a window of five frames slides along each.

use std::collections::VecDeque;
use std::sync::Arc;

use anybatch_core::{Error, Result};
use anybatch_dataset::{Clip, Size, Split};
use anybatch_loader::{Clips, enlarged};
use anybatch_media::{Input, Inputs, Picture, rgb_bytes};

use crate::backend::Images;
use crate::tasks::prediction::{Needs, Session, originals, sizes_among, split_of, unscaled};

/// The frames on each side of the one that is upscaled.
const REACH: usize = Clip::WINDOW / 2;

/// Pictures that follow one another and share a folder are one clip.
fn clips(inputs: &Inputs) -> impl Iterator<Item = &[Input<Picture>]> {
    inputs.pictures.chunk_by(|one, next| one.source.path.parent() == next.source.path.parent())
}

pub(super) fn needs(inputs: &Inputs, pictures: &Split) -> Result<Needs> {
    let neighbours = clips(inputs).flat_map(|clip| clip.iter().zip(&clip[1..]));
    if let Some([one, next]) =
        neighbours.map(|(one, next)| [&one.source, &next.source]).find(|[one, next]| one.size != next.size)
    {
        return Err(Error::Refused(format!(
            "{} is {}, but {} before it is {}; images in one folder are one clip, so give each size a folder",
            next.path.display(),
            next.size,
            one.path.display(),
            one.size
        )));
    }
    let canvas = *sizes_among(inputs).last().expect("there is an input");
    // The window, the sample that is made of it, and the large frame on both sides of the bindings.
    let frames = (Clip::WINDOW + 1 + Clips::LAYERS) * rgb_bytes(canvas) + 2 * rgb_bytes(enlarged(canvas));
    let videos = inputs.videos.iter().map(|input| input.source.memory_bytes(Some(enlarged(input.source.size))));
    let writing = videos.max().unwrap_or(0).max(Needs::encoding(enlarged(canvas)));
    let bytes = frames as u64 + Needs::decoding(pictures, &unscaled(canvas, 1, 1)) + writing;
    Ok(Needs { canvas, layers: Clips::LAYERS, bytes_an_image: 0, bytes })
}

/// The frames around `centre`. Past an end the clip runs backwards, as in evaluation.
fn window(centre: usize, last: usize) -> [usize; Clip::WINDOW] {
    std::array::from_fn(|place| last - last.abs_diff((centre + place).abs_diff(REACH) % (2 * last).max(1)))
}

pub(super) fn run(session: &mut Session<'_>, inputs: &Inputs) -> Result<()> {
    for clip in clips(inputs) {
        let (size, paths) = (clip[0].source.size, clip.iter().map(|input| session.path_for(input)));
        let paths = paths.collect::<Result<Vec<_>>>()?;
        let frames = originals(Arc::new(split_of(clip)), 1).map(|pixels| pixels.map(|pixels| pixels.to_vec()));
        session.upscale(frames, size, |index, rgb| Picture::write(&paths[index], rgb, enlarged(size)).map(drop))?;
    }
    for input in &inputs.videos {
        let (video, mut reader) = (&input.source, input.source.read()?);
        let mut writer = reader.write_like(&session.path_for(input)?, enlarged(video.size))?;
        session.upscale(reader.by_ref(), video.size, |_, rgb| writer.push(rgb))?;
        session.close(reader).and_then(|()| writer.finish())?;
    }
    Ok(())
}

impl Session<'_> {
    /// Hands `write` each frame's index and its upscaled pixels.
    fn upscale(
        &mut self,
        frames: impl Iterator<Item = Result<Vec<u8>>>,
        size: Size,
        mut write: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        // The latest of the frames that have been read.
        let (mut frames, mut held, mut read) = (frames.fuse(), VecDeque::new(), 0);
        for centre in 0.. {
            for frame in frames.by_ref().take(centre + REACH + 1 - read) {
                held.push_back(frame?);
                read += 1;
            }
            if centre == read {
                break;
            }
            held.drain(..held.len().saturating_sub(Clip::WINDOW));
            let mut pixels = vec![0; Clips::LAYERS * rgb_bytes(size)];
            for (layer, frame) in pixels.chunks_mut(rgb_bytes(size)).zip(window(centre, read - 1)) {
                layer.copy_from_slice(&held[held.len() + frame - read]);
            }
            let sample = Arc::new(Images::unlabelled(pixels, size, Clips::LAYERS, 1));
            let large = self.planned.infer(self.observer, |model, _, _| model.predict(Arc::clone(&sample)))?;
            write(centre, &large[0].image)?;
            self.advance(1)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_turns_back_at_both_ends_of_a_clip_of_any_length() {
        assert_eq!([0, 3, 6].map(|centre| window(centre, 6)), [[2, 1, 0, 1, 2], [1, 2, 3, 4, 5], [4, 5, 6, 5, 4]]);
        assert_eq!([window(0, 0), window(0, 1), window(1, 1)], [[0; 5], [0, 1, 0, 1, 0], [1, 0, 1, 0, 1]]);
    }
}
