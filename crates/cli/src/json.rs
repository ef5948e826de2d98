//! JSON for scripts.

use std::path::Path;

/// An object with `path`, and `path_bytes` too if that is not UTF-8.
pub fn json_with_path(mut object: serde_json::Value, path: &Path) -> serde_json::Value {
    object["path"] = path.to_string_lossy().into();
    if path.to_str().is_none() {
        object["path_bytes"] = path.as_os_str().as_encoded_bytes().into();
    }
    object
}
