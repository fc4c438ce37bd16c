//! Small operations on files, with errors that name the file.
