//! Whole runs, without PyTorch.

mod export;
mod fake;
mod training;
