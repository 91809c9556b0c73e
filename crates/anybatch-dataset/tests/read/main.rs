//! Datasets as users have them, opened through the public interface.

mod any_input;
mod coco;
mod cvat;
mod every_format;
mod folders;
mod images;
mod limits;
mod lookalikes;
mod masks;
mod real_data;
mod scratch;
mod split_folders;
mod tables;
mod tfrecord;
mod voc;
mod writers;
mod yolo;
