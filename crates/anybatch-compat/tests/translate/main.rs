mod any_input;
mod detectron2;
mod own_flags;
mod ssd;
mod support;
mod tdan;
mod tf;
mod yolo;
