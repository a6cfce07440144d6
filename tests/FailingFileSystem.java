package org.apache.hadoop.fs;

import java.io.*;
import java.net.URI;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.util.Progressable;

/** The local disk under any scheme, with faults to order. Like remote stores, it renames over no existing file. */
public class FailingFileSystem extends RawLocalFileSystem {
    private static String pattern = "", kind = "";
    private static int times;
    private URI uri;

    /** The next `count` calls whose "operation path" matches throw the exception of this class. */
    public static synchronized void fail(String calls, String exception, int count) {
        pattern = calls;
        kind = exception;
        times = count;
    }

    static synchronized void check(String operation, Path path) throws IOException {
        if (times > 0 && (operation + " " + path).matches(pattern)) {
            times--;
            try {
                Object[] message = {operation + " was made to fail"};
                throw (IOException) Class.forName(kind).getConstructor(new Class[] {String.class}).newInstance(message);
            } catch (ReflectiveOperationException error) {
                throw new IllegalStateException(error);
            }
        }
    }

    public void initialize(URI name, Configuration config) throws IOException {
        uri = URI.create(name.getScheme() + "://" + name.getAuthority());
        super.initialize(name, config);
    }

    public URI getUri() {
        return uri == null ? super.getUri() : uri;
    }

    public void setPermission(Path path, FsPermission permission) {}

    public FileStatus getFileStatus(Path path) throws IOException {
        check("status", path);
        File file = pathToFile(path);
        if (!file.exists()) throw new FileNotFoundException(path + " does not exist");
        return new FileStatus(file.length(), file.isDirectory(), 1, 1 << 25, file.lastModified(), makeQualified(path));
    }

    public boolean exists(Path path) throws IOException {
        check("status", path);
        return super.exists(path);
    }

    public FileStatus[] listStatus(Path path) throws IOException {
        check("list", path);
        return super.listStatus(path);
    }

    public FSDataInputStream open(final Path path, int size) throws IOException {
        check("open", path);
        final FSDataInputStream file = super.open(path, size);
        return new FSDataInputStream(new FSInputStream() {
            public int read(byte[] buffer, int start, int count) throws IOException {
                if (file.getPos() > 0) FailingFileSystem.check("read", path);
                return file.read(buffer, start, Math.min(count, 65536));
            }
            public int read() throws IOException { return file.read(); }
            public void seek(long position) throws IOException { file.seek(position); }
            public long getPos() throws IOException { return file.getPos(); }
            public boolean seekToNewSource(long position) { return false; }
            public void close() throws IOException { file.close(); }
        });
    }

    public FSDataOutputStream create(
        Path path, boolean overwrite, int size, short replicas, long block, Progressable progress
    ) throws IOException {
        check("create", path);
        return super.create(path, overwrite, size, replicas, block, progress);
    }

    public boolean mkdirs(Path path) throws IOException {
        check("mkdirs", path);
        return super.mkdirs(path);
    }

    public boolean rename(Path from, Path to) throws IOException {
        check("rename", to);
        return !pathToFile(to).isFile() && super.rename(from, to);
    }

    public boolean delete(Path path, boolean recursive) throws IOException {
        check("delete", path);
        return super.delete(path, recursive);
    }
}
