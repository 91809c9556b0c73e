//! Datasets as users have them, opened through the public interface.

mod any_input;
mod benchmarks;
mod coco;
mod cvat;
mod encodings;
mod every_format;
mod folders;
mod images;
mod limits;
mod lookalikes;
mod mask_images;
mod masks;
mod real_data;
mod scratch;
mod split_folders;
mod stale;
mod tables;
mod tfrecord;
mod tools;
mod voc;
mod writers;
mod yolo;
mod yolo_columns;
