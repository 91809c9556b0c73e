//! Whole runs, without PyTorch.

mod damage;
mod export;
mod fake;
mod precision;
mod training;
