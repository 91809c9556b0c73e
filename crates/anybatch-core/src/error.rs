//! Why work stopped. The kind decides the exit status, and the exception that Python raises.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be met as given. The message ends with the remedy.
    #[error("{0}")]
    Refused(String),
    /// Work that had begun could not continue.
    #[error("{0}")]
    Failed(String),
    /// The loss or the weights are not finite. Only a changed recipe can help.
    #[error("{0}")]
    Diverged(String),
    /// The GPU reported a fault. It then refuses all work, so nothing is tried again in this process.
    #[error("{0}")]
    DeviceFault(String),
    /// An allocation failed. The work that met it was undone, and may be tried again.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// Cutting a group into micro-batches would change the result, for this reason. The step was undone.
    #[error("the batch cannot be cut, because {0}")]
    Inexact(String),
    #[error("interrupted")]
    Interrupted,
    /// An exception from the tensor side, kept whole so that its traceback reaches the user.
    #[error(transparent)]
    Foreign(Box<dyn std::error::Error + Send + Sync>),
}
