//! Serialises a list of plain values as one run of bytes: `#[serde(with = "crate::core::packed")]`.

use bytemuck::Pod;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};
use serde_bytes::ByteBuf;

pub fn serialize<T: Pod, S: Serializer>(values: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytemuck::cast_slice(values))
}

pub fn deserialize<'de, T: Pod, L: From<Vec<T>>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<L, D::Error> {
    let bytes = ByteBuf::deserialize(deserializer)?;
    if !bytes.len().is_multiple_of(size_of::<T>()) {
        return Err(D::Error::invalid_length(bytes.len(), &"whole values"));
    }
    Ok(bytemuck::pod_collect_to_vec(&bytes).into())
}
