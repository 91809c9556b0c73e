//! Draws detections on a picture.

use std::ops::Range;

use ab_glyph::{Font, FontRef, PxScale, ScaleFont, point};
use anybatch_dataset::Size;
use anybatch_dataset::mask::Runs;
use anybatch_metrics::Detection;

const MASK_OPACITY: f32 = 0.45;
/// A line's width and the text's height in pixels: at least, and for each pixel of the picture's longer side.
const LINE: (f32, f32) = (1.0, 1.0 / 500.0);
const TEXT: (f32, f32) = (12.0, 1.0 / 80.0);
/// Steps of this fraction of the colour circle never bring two classes together, and keep the first few far apart.
const HUE_STEP: f32 = 0.381_966;

type Colour = [u8; 3];

pub fn colour_of(class: u32) -> [u8; 3] {
    let sextant = (class as f32 * HUE_STEP).fract() * 6.0;
    [0.0, 4.0, 2.0].map(|shift: f32| {
        let value = (((sextant + shift) % 6.0 - 3.0).abs() - 1.0).clamp(0.0, 1.0);
        (40.0 + 215.0 * value) as u8
    })
}

/// Black or white, whichever is easier to read on `ground`.
fn ink_on(ground: Colour) -> Colour {
    let [red, green, blue] = ground.map(f32::from);
    if 0.299 * red + 0.587 * green + 0.114 * blue > 140.0 { [0; 3] } else { [255; 3] }
}

struct Canvas<'a> {
    pixels: &'a mut [Colour],
    width: i64,
    height: i64,
}

impl Canvas<'_> {
    /// Whatever lies outside the picture is left out.
    fn tint(&mut self, across: Range<i64>, down: Range<i64>, colour: Colour, opacity: f32) {
        for y in down.start.max(0)..down.end.min(self.height) {
            for x in across.start.max(0)..across.end.min(self.width) {
                for (value, wanted) in self.pixels[(y * self.width + x) as usize].iter_mut().zip(colour) {
                    *value = (f32::from(*value) * (1.0 - opacity) + f32::from(wanted) * opacity).round() as u8;
                }
            }
        }
    }

    fn scaled(&self, (least, fraction): (f32, f32)) -> f32 {
        (self.width.max(self.height) as f32 * fraction).round().max(least)
    }

    /// The line straddles the box's edge, so that a small object stays in sight.
    fn outline(&mut self, [left, top, right, bottom]: [i64; 4], colour: Colour) {
        let line = self.scaled(LINE) as i64;
        let [left, top, right, bottom] = [left - line / 2, top - line / 2, right + line / 2, bottom + line / 2];
        for down in [top..top + line, bottom - line..bottom] {
            self.tint(left..right, down, colour, 1.0);
        }
        for across in [left..left + line, right - line..right] {
            self.tint(across, top..bottom, colour, 1.0);
        }
    }

    /// Above the corner if there is room, and never off the picture's right.
    fn caption(&mut self, font: &FontRef<'_>, text: &str, [left, top]: [i64; 2], ground: Colour) {
        let font = font.as_scaled(PxScale::from(self.scaled(TEXT)));
        let advance = |character| font.h_advance(font.glyph_id(character));
        let (margin, line) = (advance(' ') / 2.0, self.scaled(LINE) as i64);
        let width = (text.chars().map(advance).sum::<f32>() + 2.0 * margin).ceil() as i64;
        let height = font.height().ceil() as i64;
        let (left, top) =
            ((left - line / 2).min(self.width - width).max(0), if top < height { top } else { top - height });
        self.tint(left..left + width, top..top + height, ground, 1.0);
        let mut caret = point(left as f32 + margin, top as f32 + font.ascent().round());
        for character in text.chars() {
            if let Some(glyph) = font.outline_glyph(font.glyph_id(character).with_scale_and_position(font.scale, caret))
            {
                let corner = glyph.px_bounds().min;
                glyph.draw(|x, y, coverage| {
                    let (x, y) = (corner.x as i64 + i64::from(x), corner.y as i64 + i64::from(y));
                    self.tint(x..x + 1, y..y + 1, ink_on(ground), coverage.min(1.0));
                });
            }
            caret.x += advance(character);
        }
    }
}

pub struct Pen {
    font: FontRef<'static>,
    /// What each class is called in a picture.
    names: Vec<String>,
}

impl Pen {
    /// Also returns a warning if a name has letters that the font lacks. Such a class is shown by its number from 1.
    pub fn new(classes: &[String]) -> (Self, Option<String>) {
        let font = FontRef::try_from_slice(dejavu::sans::regular()).expect("the built-in font is valid");
        let is_drawable = |name: &str| name.chars().all(|character| font.glyph_id(character).0 != 0);
        let shown =
            |(number, name): (u32, &String)| if is_drawable(name) { name.clone() } else { format!("#{number}") };
        let names: Vec<_> = (1..).zip(classes).map(shown).collect();
        let warning = classes.iter().zip(&names).find(|(own, shown)| own != shown).map(|(own, shown)| {
            format!(
                "the font cannot draw some class names, so annotated images show their numbers, such as {shown} for \
                 {own}"
            )
        });
        (Self { font, names }, warning)
    }

    /// `detections` come best first, and the best are drawn on top. There is a mask for each, or for none.
    pub fn annotate(&self, rgb: &mut [u8], size: Size, detections: &[Detection], masks: &[Runs]) {
        let mut canvas = Canvas { pixels: rgb.as_chunks_mut().0, width: size.width.into(), height: size.height.into() };
        for (found, mask) in detections.iter().zip(masks).rev() {
            for span in mask.spans() {
                let x = i64::from(span.x);
                canvas.tint(x..x + 1, span.top.into()..span.bottom.into(), colour_of(found.class), MASK_OPACITY);
            }
        }
        let corners = |found: &Detection| found.xyxy.map(|edge| edge.round() as i64);
        detections.iter().rev().for_each(|found| canvas.outline(corners(found), colour_of(found.class)));
        for found in detections.iter().rev() {
            let (text, [left, top, ..]) =
                (format!("{} {:.2}", self.names[found.class as usize], found.score), corners(found));
            canvas.caption(&self.font, &text, [left, top], colour_of(found.class));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_the_font_lacks_is_shown_by_number() {
        let (pen, warning) = Pen::new(&["мяч".into(), "足球".into()]);
        assert_eq!(pen.names, ["мяч", "#2"]);
        assert!(warning.unwrap().contains("#2 for 足球"));
    }

    #[test]
    fn boxes_and_captions_larger_than_the_picture_are_cut() {
        let (pen, mut rgb) = (Pen::new(&["a long name".into()]).0, [0; 18]);
        let at = |xyxy| Detection { xyxy, score: 0.5, class: 0 };
        pen.annotate(&mut rgb, Size::new(3, 2), &[at([0.0, 0.0, 3.0, 2.0]), at([3.0, 2.0, 3.0, 2.0])], &[]);
        assert_eq!(rgb[..3], colour_of(0));
    }
}
