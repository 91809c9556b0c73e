//! The anybatch command.
