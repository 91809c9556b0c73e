//! The loader through its public interface.

mod alignment;
mod augmentation;
mod files;
mod fixtures;
mod masks;
mod ragged;
mod stream;
