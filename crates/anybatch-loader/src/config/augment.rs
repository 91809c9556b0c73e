//! The settings of augmentation.

/// How training images vary. The default is no augmentation.
#[derive(Clone, Debug, Default)]
pub struct Augment {
    /// The probability of joining the image with three others.
    pub mosaic: f64,
    /// The probability of blending the image with another.
    pub mixup: f64,
    /// The probability that an object is pasted again, mirrored.
    pub copy_paste: f64,
    /// Mosaic, mixup and copy-paste apply to 0-based steps below this.
    pub mosaic_until_step: u64,
    /// The largest rotation, in degrees.
    pub degrees: f64,
    /// The largest shift, as a fraction of the canvas.
    pub translate: f64,
    /// The zoom is drawn from `1 - scale` to `1 + scale`.
    pub scale: f64,
    /// The largest shear along each axis, in degrees.
    pub shear: f64,
    /// The most by which the perspective's divisor changes per pixel, along each axis.
    pub perspective: f64,
    /// The largest shift of hue, as a fraction of the colour circle.
    pub hue: f64,
    /// Saturation is multiplied by `1 - saturation` to `1 + saturation`.
    pub saturation: f64,
    /// Brightness is multiplied by `1 - value` to `1 + value`.
    pub value: f64,
    /// The probability of mirroring left and right.
    pub flip: f64,
    /// The probability of mirroring top and bottom.
    pub flip_vertical: f64,
    /// The probability of swapping a clip's axes.
    pub transpose: f64,
    /// The probability of jetson-inference's colour chain; 1 there.
    pub photometric: f64,
    /// The probability of surrounding the image with fill; 0.5 in jetson-inference.
    pub expand: f64,
    /// The most that expansion multiplies each side by; 4 in jetson-inference.
    pub expand_max: f64,
    /// The probability of running jetson-inference's crop sampler; 1 there.
    pub crop: f64,
}

impl Augment {
    pub(crate) fn makes_mosaics(&self) -> bool {
        self.mosaic > 0.0 && self.mosaic_until_step > 0
    }

    /// Whether some canvas has several images.
    pub fn combines(&self) -> bool {
        self.makes_mosaics() || self.mixup > 0.0
    }

    pub(crate) fn jitters(&self) -> bool {
        [self.degrees, self.translate, self.scale, self.shear, self.perspective].iter().any(|&limit| limit != 0.0)
    }

    /// How many of the latest images, its own among them, a mosaic draws the others from: as many as Ultralytics does.
    pub(crate) fn mosaic_reach(&self, images: usize, batch: usize) -> usize {
        if self.combines() { images.min((8 * batch).min(1000) - 1) } else { 0 }
    }

    /// Whether some scene maps its plane to the canvas by more than a mirror.
    pub(crate) fn warps(&self) -> bool {
        self.makes_mosaics() || self.jitters()
    }

    /// Whether some scene scales an image otherwise than its own size would have it scaled.
    pub(crate) fn reframes(&self) -> bool {
        self.expand > 0.0 || self.crop > 0.0
    }
}
