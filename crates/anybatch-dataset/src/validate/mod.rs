//! Checks what a reader found, whatever the label format.

mod assemble;
mod boxes;
mod encodings;
mod overlap;
mod unused;
mod warnings;

pub(crate) use assemble::assemble;
