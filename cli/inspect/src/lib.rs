//! `sframe dump` and `sframe check`.
