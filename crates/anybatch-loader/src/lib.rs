//! Decoding, augmentation and batching on threads.
