//! Whole runs, without PyTorch.

mod export;
mod fake;
mod precision;
mod training;
