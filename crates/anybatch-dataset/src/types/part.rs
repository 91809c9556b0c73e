//! The parts of a label that training has no use for. Each kind is named once for a dataset.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Keypoints,
    Score,
    TrackId,
    Rotation,
    ShortPolygon,
    VocParts,
    VocPolygon,
    Box3d,
    SecondClass,
}

impl Part {
    pub(crate) const ALL: [Self; 9] = [
        Self::Keypoints,
        Self::Score,
        Self::TrackId,
        Self::Rotation,
        Self::ShortPolygon,
        Self::VocParts,
        Self::VocPolygon,
        Self::Box3d,
        Self::SecondClass,
    ];

    /// What happens, and the remedy.
    pub(crate) fn describe(self) -> (&'static str, &'static str) {
        const NONE: &str = "none is needed to train a detector";
        match self {
            Self::Keypoints => ("keypoints are ignored", NONE),
            Self::Score => (
                "an extra column is taken for a detector's score, and is ignored",
                "if the column is an angle, write the box's four corners instead",
            ),
            Self::TrackId => ("the last column is taken for a track id, and is ignored", NONE),
            Self::Rotation => ("a rotated box is replaced by the upright box around it", NONE),
            Self::ShortPolygon => ("a polygon of fewer than three points is ignored", "redraw or delete the polygon"),
            Self::VocParts => ("<part> elements are ignored", "to train on a part, make it an <object>"),
            Self::VocPolygon => ("a polygon beside the box is ignored", "to train on masks, export them as COCO"),
            Self::Box3d => ("the 3D box is ignored", NONE),
            Self::SecondClass => ("only the first of several classes is used", "give each object one class"),
        }
    }
}

/// A set of [`Part`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Parts(u16);

impl Parts {
    pub(crate) fn with(self, part: Part, is_there: bool) -> Self {
        Self(self.0 | u16::from(is_there) << part as u16)
    }

    pub(crate) fn has(self, part: Part) -> bool {
        self.0 >> part as u16 & 1 == 1
    }
}
