//! A picture on the page. Masks are tinted into its pixels; boxes and names lie over it, so names stay text.

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::{ImageBuffer, Rgb, RgbImage, imageops};
use maud::{Markup, html};

/// In pixels.
const LONGEST_SIDE: u32 = 480;
const JPEG_QUALITY: u8 = 85;
/// With more boxes than this, names would hide the picture, and show only under the pointer.
const MOST_NAMED: usize = 12;

pub struct Outline {
    /// Left, top, right, bottom, in the pixels of the picture before it was made small.
    pub xyxy: [f32; 4],
    pub name: String,
    pub colour: [u8; 3],
}

pub struct Thumbnail {
    image: RgbImage,
    full_size: [u32; 2],
}

impl Thumbnail {
    /// `rgb` begins with the picture's rows.
    pub fn of(rgb: &[u8], [width, height]: [u32; 2]) -> Self {
        let full = ImageBuffer::<Rgb<u8>, _>::from_raw(width, height, rgb).expect("the picture is all there");
        let scale = (f64::from(LONGEST_SIDE) / f64::from(width.max(height))).min(1.0);
        let [small_width, small_height] = [width, height].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
        Self { image: imageops::thumbnail(&full, small_width, small_height), full_size: [width, height] }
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
        Figure { source, full_size: self.full_size, caption, outlines }
    }
}

pub struct Figure {
    source: String,
    full_size: [u32; 2],
    caption: String,
    outlines: Vec<Outline>,
}

impl Figure {
    fn style(&self, Outline { xyxy: [left, top, right, bottom], colour: [red, green, blue], .. }: &Outline) -> String {
        let [across, down] = self.full_size.map(|side| 100.0 / side as f32);
        format!(
            "left:{:.2}%;top:{:.2}%;width:{:.2}%;height:{:.2}%;color:rgb({red},{green},{blue})",
            left * across,
            top * down,
            (right - left) * across,
            (bottom - top) * down
        )
    }

    pub(crate) fn markup(&self) -> Markup {
        html! {
            figure.picture {
                div.frame.crowded[self.outlines.len() > MOST_NAMED] {
                    img src=(self.source) alt=(self.caption);
                    @for outline in &self.outlines {
                        div.outline style=(self.style(outline)) { span { (outline.name) } }
                    }
                }
                figcaption { (self.caption) }
            }
        }
    }
}
