//! A picture on the page. Masks are tinted into its pixels; boxes lie over it, and a box's name shows under the pointer.

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{ImageBuffer, Rgb, RgbImage, imageops};
use maud::{Markup, html};

/// In pixels.
const LONGEST_SIDE: u32 = 960;
const JPEG_QUALITY: u8 = 80;

pub struct Outline {
    /// Left, top, right, bottom, in the pixels of the picture before it was made small.
    pub xyxy: [f32; 4],
    pub name: String,
    pub colour: [u8; 3],
    /// Tells kinds of boxes apart without colour.
    pub is_dashed: bool,
}

pub struct Thumbnail {
    image: RgbImage,
    /// The rectangle that it shows: left, top, width and height.
    shows: [u32; 4],
}

impl Thumbnail {
    /// `rgb` begins with the picture's rows.
    pub fn of(rgb: &[u8], [width, height]: [u32; 2]) -> Self {
        let full = ImageBuffer::<Rgb<u8>, _>::from_raw(width, height, rgb).expect("the picture is all there");
        let scale = (f64::from(LONGEST_SIDE) / f64::from(width.max(height))).min(1.0);
        let [small_width, small_height] = [width, height].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
        Self { image: imageops::thumbnail(&full, small_width, small_height), shows: [0, 0, width, height] }
    }

    /// Pixels that have their final size, and show this left, top, width and height of a picture.
    pub fn of_part(rgb: Vec<u8>, [width, height]: [u32; 2], shows: [u32; 4]) -> Self {
        Self { image: RgbImage::from_raw(width, height, rgb).expect("the picture is all there"), shows }
    }

    pub fn size(&self) -> [u32; 2] {
        [self.image.width(), self.image.height()]
    }

    /// `pixels` are columns and rows within [`Thumbnail::size`].
    pub fn tint(&mut self, pixels: impl Iterator<Item = [u32; 2]>, colour: [u8; 3]) {
        for [x, y] in pixels {
            for (value, wanted) in self.image[(x, y)].0.iter_mut().zip(colour) {
                *value = value.midpoint(wanted);
            }
        }
    }

    pub fn into_figure(self, caption: String, outlines: Vec<Outline>) -> Figure {
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY).encode_image(&self.image).expect("it is small, and RGB");
        let source = format!("data:image/jpeg;base64,{}", BASE64_STANDARD.encode(jpeg));
        Figure { source, shows: self.shows, caption, outlines }
    }
}

pub struct Figure {
    source: String,
    shows: [u32; 4],
    caption: String,
    outlines: Vec<Outline>,
}

pub(crate) fn css_colour([red, green, blue]: [u8; 3]) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

impl Figure {
    /// The checkbox opens the picture over the page, with no script.
    pub(crate) fn markup(&self) -> Markup {
        let [left, top, width, height] = self.shows;
        let rounded = |value: f32| (value * 10.0).round() / 10.0;
        html! {
            figure.picture style=(format!("--aspect:{:.4}", f64::from(width) / f64::from(height))) {
                label {
                    input type="checkbox" aria-label="Enlarge";
                    span.frame {
                        img src=(self.source) alt=(self.caption);
                        svg viewBox=(format!("{left} {top} {width} {height}")) preserveAspectRatio="none" {
                            @for Outline { xyxy: [x0, y0, x1, y1], name, colour, is_dashed } in &self.outlines {
                                rect.dashed[*is_dashed] x=(rounded(*x0)) y=(rounded(*y0)) width=(rounded(x1 - x0))
                                    height=(rounded(y1 - y0)) stroke=(css_colour(*colour)) { title { (name) } }
                            }
                        }
                    }
                }
                figcaption { (self.caption) }
            }
        }
    }
}
