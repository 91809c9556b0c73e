//! Tells from an error's text that an allocation failed. PyTorch has a type for only one such error.

/// From PyTorch's allocators, C++, oneDNN, NVIDIA's libraries and AMD's, and from Python when there is no room for a
/// thread's stack.
const CERTAIN: [&str; 9] = [
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "could not execute a primitive",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "miopenStatusAllocFailed",
    "can't start new thread",
];
/// oneDNN's. Followed by `descriptor`, it says that an operation is not supported.
const CERTAIN_AT_END: &str = "could not create a primitive";
/// PyTorch tries each of cuDNN's engines, swallows their errors, out of memory among them, and then says one of these.
const AMBIGUOUS: [&str; 2] = ["was unable to find an engine", "Unable to find a valid cuDNN algorithm"];

fn is_certain(line: &str) -> bool {
    line.ends_with(CERTAIN_AT_END) || CERTAIN.iter().any(|words| line.contains(words))
}

/// The line of an error's message that says that an allocation failed, or may have.
pub fn out_of_memory_cause(message: &str) -> Option<&str> {
    message.lines().find(|line| is_certain(line)).or_else(|| message.lines().find(|line| may_have_other_causes(line)))
}

/// Whether an unsupported convolution or a broken cuDNN gives the same `cause`, so that no smaller plan may help.
pub(crate) fn may_have_other_causes(cause: &str) -> bool {
    AMBIGUOUS.iter().any(|words| cause.contains(words)) && !cause.lines().any(is_certain)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_ENGINE: &str = "GET was unable to find an engine to execute this computation";

    #[test]
    fn a_failed_allocation_is_certain() {
        for message in [
            "CUDA out of memory. Tried to allocate 2.00 GiB",
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 65536 bytes",
            "could not create a primitive",
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
            "cuFFT error: CUFFT_ALLOC_FAILED",
        ] {
            assert_eq!((out_of_memory_cause(message), may_have_other_causes(message)), (Some(message), false));
        }
    }

    #[test]
    fn a_missing_engine_may_have_other_causes() {
        for message in [
            NO_ENGINE,
            "FIND was unable to find an engine to execute this computation",
            "Unable to find a valid cuDNN algorithm to run convolution",
        ] {
            assert_eq!((out_of_memory_cause(message), may_have_other_causes(message)), (Some(message), true));
        }
    }

    #[test]
    fn the_cause_is_the_line_that_says_most() {
        assert_eq!(out_of_memory_cause(&format!("The following operation failed\n{NO_ENGINE}")), Some(NO_ENGINE));
        let both = format!("{NO_ENGINE}\nCUDA out of memory");
        assert_eq!((out_of_memory_cause(&both), may_have_other_causes(&both)), (Some("CUDA out of memory"), false));
    }

    #[test]
    fn other_errors_are_left_alone() {
        for message in [
            "could not create a primitive descriptor for the convolution forward propagation primitive",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
            "CUDA error: an illegal memory access was encountered",
            "",
        ] {
            assert_eq!(out_of_memory_cause(message), None);
        }
    }
}
