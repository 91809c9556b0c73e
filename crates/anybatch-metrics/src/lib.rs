//! COCO average precision.
