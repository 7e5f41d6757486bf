//! The messages and fields of `profile.proto` that we use. Texts are indices into `string_table`.
//!
//! The fields from 1001 on are ours. Other readers pass over them.

/// The version of those fields.
pub const VERSION: u32 = 1;

#[derive(prost::Message)]
pub struct Profile {
    #[prost(message, repeated, tag = "1")]
    pub sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    pub mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    pub location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    pub function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    pub string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub time_nanos: u64,
    #[prost(uint64, tag = "10")]
    pub duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    pub period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    pub period: u64,
    #[prost(uint32, tag = "1001")]
    pub version: u32,
}

#[derive(Clone, prost::Message)]
pub struct ValueType {
    #[prost(uint32, tag = "1")]
    pub kind: u32,
    #[prost(uint32, tag = "2")]
    pub unit: u32,
}

#[derive(prost::Message)]
pub struct Sample {
    #[prost(uint32, repeated, tag = "1")]
    pub location_id: Vec<u32>,
    #[prost(uint64, repeated, tag = "2")]
    pub value: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    pub label: Vec<Label>,
    #[prost(uint32, tag = "1001")]
    pub end: u32,
    #[prost(bool, tag = "1002")]
    pub is_own_work: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Label {
    #[prost(uint32, tag = "1")]
    pub key: u32,
    #[prost(uint32, tag = "2")]
    pub text: u32,
}

#[derive(prost::Message)]
pub struct Mapping {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint64, tag = "3")]
    pub memory_limit: u64,
    #[prost(uint32, tag = "5")]
    pub filename: u32,
    #[prost(uint32, tag = "6")]
    pub build_id: u32,
    #[prost(bool, tag = "7")]
    pub has_functions: bool,
}

#[derive(prost::Message)]
pub struct Location {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub mapping_id: u32,
    #[prost(uint64, tag = "3")]
    pub address: u64,
    #[prost(message, repeated, tag = "4")]
    pub line: Vec<Line>,
    #[prost(enumeration = "crate::Kind", tag = "1001")]
    pub kind: i32,
    #[prost(enumeration = "crate::Naming", tag = "1002")]
    pub naming: i32,
}

#[derive(prost::Message)]
pub struct Line {
    #[prost(uint32, tag = "1")]
    pub function_id: u32,
    #[prost(uint32, tag = "2")]
    pub line: u32,
}

#[derive(prost::Message)]
pub struct Function {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    #[prost(uint32, tag = "2")]
    pub name: u32,
    #[prost(uint32, tag = "4")]
    pub filename: u32,
}
