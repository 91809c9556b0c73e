//! Datasets as users have them, opened through the public interface.

mod any_input;
mod coco;
mod images;
mod masks;
mod real_data;
mod scratch;
mod tfrecord;
mod voc;
mod yolo;
