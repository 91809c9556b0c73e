//! Non-maximum suppression (NMS).
//!
//! torchvision's compares every surviving candidate with all the rest, and an untrained detector offers 30,000 an
//! image. Stopping at the last detection wanted bounds the work by candidates × detections.

use anybatch_metrics::{Detection, box_iou};

/// The indices to keep: each of `candidates`, which come best first, unless a better one of its class
/// has an IoU above `iou` with it.
pub fn nms(candidates: &[Detection], iou: f32, most: usize) -> Vec<usize> {
    let mut kept: Vec<usize> = Vec::new();
    for (index, candidate) in candidates.iter().enumerate() {
        if kept.len() == most {
            break;
        }
        if !kept
            .iter()
            .map(|&index| &candidates[index])
            .any(|better| better.class == candidate.class && box_iou(better.xyxy, candidate.xyxy) > iou)
        {
            kept.push(index);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kept_boxes_of_the_same_class_suppress() {
        let at = |left: f32, class| Detection { xyxy: [left, 0.0, left + 10.0, 10.0], score: 1.0, class };
        // Neighbours have an IoU of 0.54, and the first and third of 0.25.
        let candidates = [at(0.0, 0), at(3.0, 0), at(6.0, 0), at(3.0, 1)];
        assert_eq!(nms(&candidates, 0.5, 9), [0, 2, 3]);
        assert_eq!(nms(&candidates, 0.6, 2), [0, 1]);
    }
}
