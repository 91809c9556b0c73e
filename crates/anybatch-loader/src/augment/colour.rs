//! Random changes of colour.

use crate::config::Augment;
use crate::random::Rng;
use crate::recolour::{Overflow, Recolour};

const CHANNEL_ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

/// Ultralytics' jitter: hue is shifted, and saturation and value are multiplied.
pub(super) fn hsv(augment: &Augment, rng: &mut Rng) -> Option<Recolour> {
    let limits = [augment.hue, augment.saturation, augment.value];
    let [hue, saturation, value] = limits.map(|limit| rng.within(limit) as f32);
    limits.iter().any(|&limit| limit != 0.0).then_some(Recolour {
        brightness: 0.0,
        hue_turns: hue,
        saturation: (1.0 + saturation).max(0.0),
        gain: (1.0 + value).max(0.0),
        overflow: Overflow::ClipHsv,
        channels: CHANNEL_ORDERS[0],
    })
}

/// jetson-inference's chain, each link of which applies half the time.
///
/// It also tosses for whether contrast comes before or after the HSV links. Its contrast is a plain gain on
/// unclipped values, which commutes with them, so that toss changes nothing.
pub(super) fn photometric(augment: &Augment, rng: &mut Rng) -> Option<Recolour> {
    rng.chance(augment.photometric).then(|| {
        let mut link = |limit| if rng.chance(0.5) { rng.within(limit) as f32 } else { 0.0 };
        Recolour {
            brightness: link(32.0),
            hue_turns: link(18.0 / 360.0),
            saturation: 1.0 + link(0.5),
            gain: 1.0 + link(0.5),
            overflow: Overflow::ClipRgb,
            channels: CHANNEL_ORDERS[if rng.chance(0.5) { rng.index(CHANNEL_ORDERS.len()) } else { 0 }],
        }
    })
}
