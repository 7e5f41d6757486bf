//! Recordings with known contents, and what each report must make of them.

mod choices;
mod damage;
mod debug_info;
mod debuginfod;
mod deleted;
mod diff;
mod files;
mod formats;
mod go;
mod guesses;
mod jitdump;
mod kernel;
mod live;
mod moved_text;
mod nameless;
mod names;
mod older_perf;
mod own_work;
mod perf_maps;
mod repeats;
mod replay;
mod rewrites;
mod stock;
mod stubs;
mod summary;
#[path = "../support/mod.rs"]
mod support;
mod toolchains;
mod viewers;
mod weights;
