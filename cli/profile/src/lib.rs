//! Recordings, symbols and reports.
