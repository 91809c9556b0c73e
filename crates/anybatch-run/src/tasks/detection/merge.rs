//! Joins what overlapping windows have found of the same objects.
//!
//! Two windows see the same pixels where they overlap. So two detections are one object if they agree there, however
//! different the rest of them is. Objects that only touch do not agree. A window has at most one piece of an object.

use anybatch_dataset::Size;
use anybatch_dataset::mask::Runs;
use anybatch_metrics::{Detection, box_iou};

use super::in_memory::Found;

type Xyxy = [f32; 4];

/// Two pieces agree from this IoU, within the overlap. From the second, they are paired before any scores count.
const AGREEMENT: f32 = 0.5;
const EXACT_AGREEMENT: f32 = 0.98;
/// A box that ends this near to a window's border may go on beyond it. In the model's pixels.
const BORDER: f32 = 2.0;
/// A piece that ends at a border is dropped if this share of it lies in a better detection. Otherwise it loses confidence.
const CONTAINED: f32 = 0.6;
const LONE_PIECE_FACTOR: f32 = 0.5;
/// A piece with less than this share of the best one's score does not make a whole object larger.
const CREDIBLE_SHARE: f32 = 0.5;

/// One window's detections, in the image's pixels.
pub(super) struct Seen {
    pub(super) window: Xyxy,
    /// Whether it is the whole image, made smaller.
    pub(super) is_overview: bool,
    pub(super) found: Found,
}

struct Piece {
    detection: Detection,
    mask: Option<Runs>,
    view: usize,
    /// Its box, with each side that the window has cut at infinity.
    open: Xyxy,
}

impl Piece {
    fn is_cut(&self) -> bool {
        self.open.iter().any(|edge| edge.is_infinite())
    }
}

fn intersection(one: Xyxy, other: Xyxy) -> Xyxy {
    [one[0].max(other[0]), one[1].max(other[1]), one[2].min(other[2]), one[3].min(other[3])]
}

fn union(one: Xyxy, other: Xyxy) -> Xyxy {
    [one[0].min(other[0]), one[1].min(other[1]), one[2].max(other[2]), one[3].max(other[3])]
}

fn area([left, top, right, bottom]: Xyxy) -> f32 {
    (right - left).max(0.0) * (bottom - top).max(0.0)
}

/// What two windows share, and whether they only touch. It is then widened to `border` on both sides of the seam.
fn overlap(one: Xyxy, other: Xyxy, border: f32) -> Option<(Xyxy, bool)> {
    let (mut shared, mut is_seam) = (intersection(one, other), false);
    for axis in 0..2 {
        let extent = shared[axis + 2] - shared[axis];
        if extent < 0.0 {
            return None;
        } else if extent < border {
            (shared[axis], shared[axis + 2], is_seam) = (shared[axis] - border, shared[axis + 2] + border, true);
        }
    }
    Some((shared, is_seam))
}

/// The part of a piece that lies in an overlap.
struct Part {
    piece: usize,
    xyxy: Xyxy,
    mask: Option<Runs>,
}

impl Part {
    fn iou(&self, other: &Self) -> f32 {
        match (&self.mask, &other.mask) {
            _ if area(intersection(self.xyxy, other.xyxy)) == 0.0 => 0.0,
            (Some(own), Some(other)) if own.area() > 0 && other.area() > 0 => {
                let shared = own.shared_area(other);
                shared as f32 / (own.area() + other.area() - shared) as f32
            }
            _ => box_iou(self.xyxy, other.xyxy),
        }
    }
}

struct Merger {
    /// Each one's window, and whether that is the overview.
    views: Vec<(Xyxy, bool)>,
    /// Ordered by view.
    pieces: Vec<Piece>,
    border: f32,
}

impl Merger {
    fn new(seen: Vec<Seen>, image: Size, border: f32) -> Self {
        let whole = [0.0, 0.0, image.width as f32, image.height as f32];
        let (mut views, mut pieces) = (Vec::new(), Vec::new());
        for (view, Seen { window, is_overview, found }) in seen.into_iter().enumerate() {
            let (window, mut masks) = (intersection(window, whole), found.masks.into_iter());
            views.push((window, is_overview));
            for detection in found.detections {
                let (xyxy, mask) = (intersection(detection.xyxy, window), masks.next());
                let open = std::array::from_fn(|side| {
                    let is_cut =
                        (window[side] - whole[side]).abs() > 0.0 && (xyxy[side] - window[side]).abs() <= border;
                    if is_cut { [f32::NEG_INFINITY, f32::INFINITY][side / 2] } else { xyxy[side] }
                });
                pieces.extend((area(xyxy) > 0.0).then_some(Piece {
                    detection: Detection { xyxy, ..detection },
                    mask,
                    view,
                    open,
                }));
            }
        }
        Self { views, pieces, border }
    }

    fn of_view(&self, view: usize) -> std::ops::Range<usize> {
        self.pieces.partition_point(|own| own.view < view)..self.pieces.partition_point(|own| own.view <= view)
    }

    fn parts(&self, view: usize, (shared, is_seam): (Xyxy, bool)) -> Vec<Part> {
        let part = |piece: usize| {
            let Piece { detection, mask, open, .. } = &self.pieces[piece];
            let xyxy = intersection(if is_seam { *open } else { detection.xyxy }, shared);
            let mask = || mask.as_ref().filter(|_| !is_seam).map(|mask| mask.within(shared.map(|edge| edge as u32)));
            (area(xyxy) > 0.0).then(|| Part { piece, xyxy, mask: mask() })
        };
        self.of_view(view).filter_map(part).collect()
    }

    /// Pairs of pieces that agree, the surest first; and for each view, the others that it overlaps.
    fn agreements(&self) -> (Vec<[usize; 2]>, Vec<Vec<usize>>) {
        let (mut pairs, mut neighbours) = (Vec::new(), vec![Vec::new(); self.views.len()]);
        // From the top, so that a view is compared only with the rows that it reaches.
        let mut order: Vec<_> = (0..self.views.len()).collect();
        order.sort_by(|&one, &other| self.views[one].0[1].total_cmp(&self.views[other].0[1]));
        for (place, &first) in order.iter().enumerate() {
            let window = self.views[first].0;
            for &second in order[place + 1..].iter().take_while(|&&other| self.views[other].0[1] <= window[3]) {
                let Some(shared) = overlap(window, self.views[second].0, self.border) else { continue };
                neighbours[first].push(second);
                neighbours[second].push(first);
                let others = self.parts(second, shared);
                for part in self.parts(first, shared) {
                    let own = self.pieces[part.piece].detection;
                    for other in others.iter().filter(|other| self.pieces[other.piece].detection.class == own.class) {
                        let (iou, score) =
                            (part.iou(other), (own.score * self.pieces[other.piece].detection.score).sqrt());
                        // Of exact agreements, the larger is the less likely to be chance.
                        let weight = if iou >= EXACT_AGREEMENT { 1.0 + area(part.xyxy) } else { iou * score };
                        pairs.extend((iou >= AGREEMENT).then_some((weight, [part.piece, other.piece])));
                    }
                }
            }
        }
        pairs.sort_by(|one, other| other.0.total_cmp(&one.0));
        (pairs.into_iter().map(|(_, pair)| pair).collect(), neighbours)
    }

    /// The pieces of each object.
    fn groups(&self, agreements: Vec<[usize; 2]>) -> Vec<Vec<usize>> {
        let mut group_of: Vec<_> = (0..self.pieces.len()).collect();
        let mut groups: Vec<_> = group_of.iter().map(|&piece| vec![piece]).collect();
        for pair in agreements {
            let mut pair = pair.map(|piece| group_of[piece]);
            pair.sort_by_key(|&group| groups[group].len());
            let [smaller, larger] = pair;
            let has_view =
                |piece: &usize| groups[larger].iter().any(|&own| self.pieces[own].view == self.pieces[*piece].view);
            if smaller != larger && !groups[smaller].iter().any(has_view) {
                for piece in std::mem::take(&mut groups[smaller]) {
                    group_of[piece] = larger;
                    groups[larger].push(piece);
                }
            }
        }
        groups.retain(|group| !group.is_empty());
        groups
    }

    /// From the windows that see all of the object if there are any, else from the overview, else from all its pieces.
    fn object(&self, group: &[usize]) -> (Detection, Option<Runs>) {
        let by_score = |one: &&Piece, other: &&Piece| one.detection.score.total_cmp(&other.detection.score);
        let all = || group.iter().map(|&piece| &self.pieces[piece]);
        let best = all().max_by(by_score).expect("a group has a piece");
        let credible =
            || all().filter(|own| best.is_cut() || own.detection.score >= CREDIBLE_SHARE * best.detection.score);
        let around = credible().map(|own| own.detection.xyxy).fold(best.detection.xyxy, union);
        let sees_all = |own: &&Piece| area(intersection(self.views[own.view].0, around)) >= area(around);
        let mut whole: Vec<_> = credible().filter(sees_all).collect();
        if whole.iter().any(|own| !self.views[own.view].1) {
            whole.retain(|own| !self.views[own.view].1);
        }
        let Some(clearest) = whole.iter().copied().max_by(by_score) else {
            let spans = credible().filter_map(|own| own.mask.as_ref()).flat_map(Runs::spans).copied();
            return (
                Detection { xyxy: around, ..best.detection },
                best.mask.as_ref().map(|_| Runs::union_of(spans.collect())),
            );
        };
        let weight = |own: &Piece| f64::from(own.detection.score.max(f32::MIN_POSITIVE));
        let total: f64 = whole.iter().map(|own| weight(own)).sum();
        let mean = |side: usize| {
            whole.iter().map(|own| weight(own) * f64::from(own.detection.xyxy[side])).sum::<f64>() / total
        };
        (Detection { xyxy: std::array::from_fn(|side| mean(side) as f32), ..best.detection }, clearest.mask.clone())
    }

    /// Whether windows have cut the same side of all these pieces, so that the object may go on beyond them.
    fn is_unfinished(&self, group: &[usize]) -> bool {
        (0..4).any(|side| group.iter().all(|&piece| self.pieces[piece].open[side].is_infinite()))
    }

    /// For an unfinished object: what its score is multiplied by, or `None` if it is a part of what a neighbour has found.
    fn doubt(&self, Detection { xyxy, score, class }: Detection, group: &[usize], neighbours: &[usize]) -> Option<f32> {
        let holds = |other: Xyxy, share: f32| area(intersection(other, xyxy)) >= share * area(xyxy);
        let others = neighbours.iter().flat_map(|&view| self.of_view(view)).filter(|other| !group.contains(other));
        let mut rivals = others.map(|other| &self.pieces[other].detection);
        if rivals
            .any(|other| other.class == class && other.score >= CREDIBLE_SHARE * score && holds(other.xyxy, CONTAINED))
        {
            return None;
        }
        let was_overlooked = neighbours.iter().any(|&view| !self.views[view].1 && holds(self.views[view].0, 1.0));
        Some(if was_overlooked { LONE_PIECE_FACTOR } else { 1.0 })
    }
}

/// `scale` leads from the image's pixels to the model's.
pub(super) fn merge(seen: Vec<Seen>, size: Size, scale: f32) -> Found {
    let merger = Merger::new(seen, size, BORDER / scale);
    let (agreements, neighbours) = merger.agreements();
    let object = |group: Vec<usize>| {
        let ((detection, mask), first) = (merger.object(&group), &merger.pieces[group[0]]);
        let factor =
            if merger.is_unfinished(&group) { merger.doubt(detection, &group, &neighbours[first.view])? } else { 1.0 };
        Some((Detection { score: detection.score * factor, ..detection }, mask))
    };
    let mut objects: Vec<_> = merger.groups(agreements).into_iter().filter_map(object).collect();
    objects.sort_by(|one, other| other.0.score.total_cmp(&one.0.score));
    let (detections, masks): (Vec<_>, Vec<_>) = objects.into_iter().unzip();
    Found { size, detections, masks: masks.into_iter().flatten().collect() }
}
