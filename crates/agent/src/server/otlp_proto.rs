//! The messages and fields of OTLP 1.10.0 that we use. Those of profiles had other numbers before it.
//!
//! No number is negative, so the unsigned types have the same encoding as the signed ones there.

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Request {
    #[prost(message, repeated, tag = "1")]
    pub resource_profiles: Vec<ResourceProfiles>,
    #[prost(message, optional, tag = "2")]
    pub dictionary: Option<Dictionary>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct PartialSuccess {
    #[prost(uint64, tag = "1")]
    pub rejected_profiles: u64,
    #[prost(string, tag = "2")]
    pub error_message: String,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Status {
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Dictionary {
    #[prost(message, repeated, tag = "1")]
    pub mapping_table: Vec<Mapping>,
    #[prost(message, repeated, tag = "2")]
    pub location_table: Vec<Location>,
    #[prost(message, repeated, tag = "3")]
    pub function_table: Vec<Function>,
    #[prost(message, repeated, tag = "4")]
    pub link_table: Vec<Link>,
    #[prost(string, repeated, tag = "5")]
    pub string_table: Vec<String>,
    #[prost(message, repeated, tag = "6")]
    pub attribute_table: Vec<Attribute>,
    #[prost(message, repeated, tag = "7")]
    pub stack_table: Vec<Stack>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct ResourceProfiles {
    #[prost(message, optional, tag = "1")]
    pub resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    pub scope_profiles: Vec<ScopeProfiles>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Resource {
    #[prost(message, repeated, tag = "1")]
    pub attributes: Vec<KeyValue>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(message, optional, tag = "2")]
    pub value: Option<AnyValue>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct AnyValue {
    #[prost(string, tag = "1")]
    pub string_value: String,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct ScopeProfiles {
    #[prost(message, optional, tag = "1")]
    pub scope: Option<Scope>,
    #[prost(message, repeated, tag = "2")]
    pub profiles: Vec<Profile>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Scope {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Profile {
    #[prost(message, optional, tag = "1")]
    pub sample_type: Option<ValueType>,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Sample>,
    #[prost(fixed64, tag = "3")]
    pub time_unix_nano: u64,
    #[prost(uint64, tag = "4")]
    pub duration_nano: u64,
    #[prost(message, optional, tag = "5")]
    pub period_type: Option<ValueType>,
    #[prost(uint64, tag = "6")]
    pub period: u64,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct ValueType {
    #[prost(uint32, tag = "1")]
    pub type_strindex: u32,
    #[prost(uint32, tag = "2")]
    pub unit_strindex: u32,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Sample {
    #[prost(uint32, tag = "1")]
    pub stack_index: u32,
    #[prost(uint64, repeated, tag = "4")]
    pub values: Vec<u64>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Mapping {
    #[prost(uint32, tag = "4")]
    pub filename_strindex: u32,
    #[prost(uint32, repeated, tag = "5")]
    pub attribute_indices: Vec<u32>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Location {
    #[prost(uint32, tag = "1")]
    pub mapping_index: u32,
    #[prost(uint64, tag = "2")]
    pub address: u64,
    #[prost(message, repeated, tag = "3")]
    pub lines: Vec<Line>,
    #[prost(uint32, repeated, tag = "4")]
    pub attribute_indices: Vec<u32>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Line {
    #[prost(uint32, tag = "1")]
    pub function_index: u32,
    #[prost(uint32, tag = "2")]
    pub line: u32,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Function {
    #[prost(uint32, tag = "1")]
    pub name_strindex: u32,
    #[prost(uint32, tag = "3")]
    pub filename_strindex: u32,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Link {}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Attribute {
    #[prost(uint32, tag = "1")]
    pub key_strindex: u32,
    #[prost(message, optional, tag = "2")]
    pub value: Option<AnyValue>,
}

#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Stack {
    #[prost(uint32, repeated, tag = "1")]
    pub location_indices: Vec<u32>,
}
